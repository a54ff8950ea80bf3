//! The object store that all machines share, and what can go wrong on the way to it.
//!
//! A request belongs to the world and not to its sender. So it takes effect when it arrives, even if its
//! sender has given up, been deposed or died by then.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryFutureExt, stream};
use parking_lot::{Mutex, MutexGuard};
use raftlog_node::simulation::{Bucket, BucketError, BucketResult, Object};
use tokio::sync::oneshot;

use super::timeline::{name, note};
use super::{clock, random};

pub type Objects = BTreeMap<String, Bytes>;

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    /// Each way takes up to so much longer.
    Delay(Duration),
    /// This share of the requests fails, and has no effect.
    Refusal(f64),
    /// This share takes effect, and fails all the same.
    FalseFailure(f64),
    /// This share takes effect, and is never answered.
    LostAnswer(f64),
    /// Requests fail at once, and take effect up to so much later.
    LateEffect(Duration),
    /// No request arrives until the rule is lifted.
    Hang,
}

pub struct Rule {
    pub hosts: Vec<usize>,
    pub trouble: Trouble,
    /// It has made a difference to a request.
    pub has_struck: bool,
}

#[derive(Clone)]
pub struct SharedBucket(Arc<Mutex<Service>>);

pub struct Service {
    pub objects: Objects,
    /// By their numbers.
    pub rules: BTreeMap<usize, Rule>,
    latency: Duration,
    /// Those that are on their way, in the order in which they were sent.
    requests: Vec<Request>,
}

struct Request {
    host: usize,
    arrives_at: Duration,
    effect: Box<dyn FnOnce(&mut Objects) + Send>,
}

/// What the sender of a request is told.
#[derive(Clone, Copy, Debug)]
enum Answer {
    Truth,
    Failure,
    Silence,
}

/// What becomes of one request.
#[derive(Debug)]
struct Fate {
    /// `None` if it never arrives.
    way_there: Option<Duration>,
    way_back: Duration,
    answer: Answer,
    /// Its sender has the answer before it has arrived.
    is_answered_early: bool,
}

impl SharedBucket {
    pub fn new(latency: Duration) -> Self {
        let service = Service {
            objects: Objects::new(),
            rules: BTreeMap::new(),
            latency,
            requests: Vec::new(),
        };
        Self(Arc::new(Mutex::new(service)))
    }

    pub fn service(&self) -> MutexGuard<'_, Service> {
        self.0.lock()
    }

    pub fn client_on(&self, host: usize) -> Arc<dyn Bucket> {
        Arc::new(BucketClient { bucket: self.clone(), host })
    }
}

impl Service {
    /// Lets the requests that have arrived take effect.
    pub(super) fn deliver(&mut self) {
        let Self { objects, rules, requests, .. } = self;
        let is_due = |request: &mut Request| {
            let is_hang = |rule: &&mut Rule| {
                matches!(rule.trouble, Trouble::Hang) && rule.hosts.contains(&request.host)
            };
            let hang = rules.values_mut().find(is_hang).map(|rule| rule.has_struck = true);
            hang.is_none() && request.arrives_at <= clock::now()
        };
        requests.extract_if(.., is_due).for_each(|request| (request.effect)(objects));
    }

    /// When the last request that has been sent so far arrives.
    pub fn last_arrival(&self) -> Duration {
        self.requests.iter().map(|request| request.arrives_at).max().unwrap_or_default()
    }

    fn draw_fate(&mut self, host: usize) -> Fate {
        let share_of = |time: Duration| time.mul_f32(random::within(0.0..1.0));
        let mut fate = Fate {
            way_there: Some(share_of(self.latency)),
            way_back: share_of(self.latency),
            answer: Answer::Truth,
            is_answered_early: false,
        };
        for rule in self.rules.values_mut().filter(|rule| rule.hosts.contains(&host)) {
            match rule.trouble {
                Trouble::Delay(most) => {
                    fate.way_there = fate.way_there.map(|time| time + share_of(most));
                    fate.way_back += share_of(most);
                }
                Trouble::Refusal(share) if random::chance(share) => {
                    fate.way_there = None;
                    fate.answer = Answer::Failure;
                }
                Trouble::FalseFailure(share) if random::chance(share) => {
                    fate.answer = Answer::Failure;
                }
                Trouble::LostAnswer(share) if random::chance(share) => {
                    fate.answer = Answer::Silence
                }
                Trouble::LateEffect(most) => {
                    fate.way_there = fate.way_there.map(|time| time + share_of(most));
                    fate.answer = Answer::Failure;
                    fate.is_answered_early = true;
                }
                _ => continue,
            }
            rule.has_struck = true;
        }
        fate
    }
}

struct BucketClient {
    bucket: SharedBucket,
    host: usize,
}

impl BucketClient {
    async fn send<T: Send + 'static>(
        &self,
        effect: impl FnOnce(&mut Objects) -> BucketResult<T> + Send + 'static,
    ) -> BucketResult<T> {
        let fate = self.bucket.service().draw_fate(self.host);
        let (sender, outcome) = oneshot::channel();
        let request = fate.way_there.map(|time| Request {
            host: self.host,
            arrives_at: clock::now() + time,
            effect: Box::new(|objects| _ = sender.send(effect(objects))),
        });
        self.bucket.service().requests.extend(request);
        let outcome = if fate.is_answered_early { None } else { outcome.await.ok() };
        tokio::time::sleep(fate.way_back).await;
        match (fate.answer, outcome) {
            (Answer::Truth, Some(outcome)) => outcome,
            (Answer::Silence, _) => std::future::pending().await,
            _ => Err(BucketError::Failed("the connection was reset".into())),
        }
    }
}

impl Bucket for BucketClient {
    fn put<'a>(&'a self, object: &'a str, content: Bytes) -> BoxFuture<'a, BucketResult<()>> {
        let object = object.to_owned();
        let sender = name(self.host);
        let put = move |objects: &mut Objects| {
            note(format!("({sender} stores {object})"));
            objects.insert(object, content);
            Ok(())
        };
        self.send(put).boxed()
    }

    fn get<'a>(&'a self, object: &'a str, range: Range<u64>) -> BoxFuture<'a, BucketResult<Bytes>> {
        let object = object.to_owned();
        let get = move |objects: &mut Objects| {
            let content = objects.get(&object).ok_or(BucketError::NotFound)?;
            let within = |position: u64| content.len().min(position as usize);
            Ok(content.slice(within(range.start)..within(range.end)))
        };
        self.send(get).boxed()
    }

    fn delete<'a>(&'a self, object: &'a str) -> BoxFuture<'a, BucketResult<()>> {
        let object = object.to_owned();
        let sender = name(self.host);
        let delete = move |objects: &mut Objects| {
            note(format!("({sender} deletes {object})"));
            objects.remove(&object);
            Ok(())
        };
        self.send(delete).boxed()
    }

    fn list<'a>(&'a self, folder: &'a str) -> BoxStream<'a, BucketResult<Object>> {
        let prefix = format!("{folder}/");
        let list =
            move |objects: &mut Objects| {
                let below = objects.iter().filter(|(name, _)| name.starts_with(&prefix));
                Ok(random::shuffled(below.map(|(name, content)| Object {
                    name: name.clone(),
                    bytes: content.len() as u64,
                })))
            };
        let items = |objects: Vec<Object>| stream::iter(objects).map(Ok);
        self.send(list).map_ok(items).try_flatten_stream().boxed()
    }
}
