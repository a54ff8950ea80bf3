//! The node's client for S3, against MinIO. Answers that MinIO cannot be made to give, such as that of a
//! skewed clock, are scripted in the runtime crate's tests.

use std::time::{Duration, Instant};

use bytes::Bytes;
use cluster_tests::bucket::{BucketAccess, Minio};
use cluster_tests::bucket_relay::BucketRelay;
use cluster_tests::wait_until;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use raftlog_runtime::env::{Bucket, BucketError, Object};

const DIGITS: Bytes = Bytes::from_static(b"0123456789");
const LARGEST_OBJECT: usize = 32 << 20;

async fn names(bucket: &dyn Bucket, folder: &str) -> Vec<String> {
    let listing = bucket.list(folder).map_ok(|object| object.name);
    let mut names: Vec<String> = listing.try_collect().await.unwrap();
    names.sort();
    names
}

/// Checks that each kind of call fails with one short line, which has `expected` and no key.
async fn assert_every_call_fails(access: &BucketAccess, expected: &str) {
    let bucket = access.open();
    for error in [
        bucket.put("a", DIGITS).await.unwrap_err(),
        bucket.get("a", 0..1).await.unwrap_err(),
        bucket.delete("a").await.unwrap_err(),
        bucket.list("").next().await.unwrap().unwrap_err(),
    ] {
        let BucketError::Failed(text) = error else { panic!("{error:?}, and not {expected:?}") };
        assert!(text.contains(expected), "{text:?} lacks {expected:?}");
        assert!(text.len() < 200 && !text.contains(['<', '\n']), "{text}");
        assert!(!text.contains(&access.secret) && !text.contains(&access.key_id), "{text}");
    }
}

#[tokio::test]
async fn the_largest_object_comes_back_whole_from_parallel_ranges() {
    const RANGE: usize = 2 << 20;
    let minio = Minio::start().await;
    let bucket = minio.access.open();
    let mut content = vec![0; LARGEST_OBJECT];
    rand::fill(&mut content[..]);
    bucket.put("a/b", content.clone().into()).await.unwrap();
    let starts = (0..LARGEST_OBJECT as u64).step_by(RANGE);
    let parts = try_join_all(starts.map(|start| bucket.get("a/b", start..start + RANGE as u64)));
    assert!(parts.await.unwrap().concat() == content);
    assert_eq!(
        minio.objects().await,
        [Object { name: "a/b".into(), bytes: LARGEST_OBJECT as u64 }]
    );
}

#[tokio::test]
async fn a_range_past_the_end_gives_fewer_bytes_or_none() {
    let minio = Minio::start().await;
    let bucket = minio.access.open();
    minio.write("digits", DIGITS).await;
    for (range, expected) in
        [(2..5, "234"), (8..u64::MAX, "89"), (10..12, ""), (50..60, ""), (3..3, "")]
    {
        assert_eq!(bucket.get("digits", range).await.unwrap(), expected);
    }
    minio.write("empty", "").await;
    assert_eq!(bucket.get("empty", 0..10).await.unwrap(), "");
}

#[tokio::test]
async fn a_deleted_object_is_not_found_and_can_be_deleted_again() {
    let minio = Minio::start().await;
    let bucket = minio.access.open();
    minio.write("a", DIGITS).await;
    assert!(minio.holds("345").await);
    minio.delete("a").await;
    assert_eq!(bucket.get("a", 0..1).await, Err(BucketError::NotFound));
    assert_eq!(bucket.delete("a").await, Ok(()));
    assert!(!minio.holds("345").await);
}

#[tokio::test]
async fn a_listing_has_all_below_its_folder_and_nothing_else() {
    let minio = Minio::start().await;
    let at = |url: &str| BucketAccess { url: url.into(), ..minio.access.clone() }.open();
    let whole = at("s3://records");
    for name in ["p q+é/a/1", "p q+é/a/b/2", "p q+é/ab/3", "p q+é2/a/4"] {
        whole.put(name, DIGITS).await.unwrap();
    }
    let prefixed = at("s3://records/p q+é/");
    assert_eq!(names(&*prefixed, "a").await, ["a/1", "a/b/2"]);
    assert_eq!(names(&*prefixed, "").await, ["a/1", "a/b/2", "ab/3"]);
    assert!(names(&*prefixed, "c/").await.is_empty());
    assert_eq!(names(&*whole, "").await.len(), 4);
}

#[tokio::test]
async fn a_listing_goes_on_past_its_first_page() {
    let minio = Minio::start().await;
    let expected: Vec<String> = (0..1010).map(|number| format!("{number:04}")).collect();
    stream::iter(&expected).for_each_concurrent(16, |name| minio.write(name, "")).await;
    assert_eq!(names(&*minio.access.open(), "").await, expected);
}

#[tokio::test]
async fn each_mistake_in_the_settings_is_named_with_its_cure() {
    let minio = Minio::start().await;
    let right = || minio.access.clone();
    let with_tls = format!("https://{}", minio.address);
    for (access, expected) in [
        (BucketAccess { key_id: "mistaken".into(), ..right() }, "check AWS_ACCESS_KEY_ID"),
        (BucketAccess { secret: "mistaken".into(), ..right() }, "check AWS_SECRET_ACCESS_KEY"),
        (BucketAccess { url: "s3://absent/a".into(), ..right() }, "has no such bucket"),
        (BucketAccess { region: "us-west-2".into(), ..right() }, "set bucket.region to eu-test-1"),
        (BucketAccess { endpoint: with_tls, ..right() }, "write http:// in bucket.endpoint"),
    ] {
        assert_every_call_fails(&access, expected).await;
    }
}

#[tokio::test]
async fn a_refusal_in_the_middle_of_an_upload_is_named() {
    let minio = Minio::start().await;
    let bucket = BucketAccess { secret: "mistaken".into(), ..minio.access.clone() }.open();
    let error = bucket.put("a", vec![0; LARGEST_OBJECT].into()).await.unwrap_err();
    assert!(error.to_string().contains("check AWS_SECRET_ACCESS_KEY"), "{error}");
}

#[tokio::test]
async fn a_client_fails_while_the_store_is_down_and_goes_on_once_it_is_back() {
    let mut minio = Minio::start().await;
    let bucket = minio.access.open();
    bucket.put("a", DIGITS).await.unwrap();
    minio.stop();
    assert_every_call_fails(&minio.access, "refuses connections: start the store").await;
    let start = Instant::now();
    bucket.get("a", 0..10).await.unwrap_err();
    assert!(start.elapsed() < Duration::from_secs(2), "{:?}", start.elapsed());
    minio.start_again().await;
    assert_eq!(bucket.get("a", 0..10).await, Ok(DIGITS));
}

#[tokio::test]
async fn each_call_is_one_request_however_slow_the_store_is() {
    const DELAY: Duration = Duration::from_millis(50);
    let minio = Minio::start().await;
    let relay = BucketRelay::before(&minio).await;
    let bucket = relay.access.open();
    relay.delay(DELAY);
    let start = Instant::now();
    bucket.put("a", DIGITS).await.unwrap();
    bucket.get("a", 0..100).await.unwrap();
    bucket.delete("a").await.unwrap();
    assert!(start.elapsed() >= 3 * DELAY);
    let methods = relay.take_requests().into_iter().map(|request| request.method);
    assert_eq!(methods.collect::<Vec<_>>(), ["PUT", "GET", "DELETE"]);
}

#[tokio::test]
async fn a_put_waits_out_a_store_that_hangs() {
    let minio = Minio::start().await;
    let relay = BucketRelay::before(&minio).await;
    let bucket = relay.access.open();
    relay.hang();
    let heal = async {
        wait_until("the put to arrive", async || !relay.take_requests().is_empty()).await;
        assert_eq!(minio.read("a").await, None);
        relay.heal();
    };
    let (put, ()) = tokio::join!(bucket.put("a", DIGITS), heal);
    assert_eq!((put, minio.read("a").await), (Ok(()), Some(DIGITS)));
}
