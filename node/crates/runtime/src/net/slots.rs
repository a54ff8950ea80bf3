//! The limits on connections: so many in all, and so many for each client.
//!
//! A *client* is an IP address. Its connections also share one quota, so a client gains no calls or
//! bytes in flight by opening more connections.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::ConnectionLimits;

/// Room for connections. Ports that are given clones of one `Slots` share that room.
///
/// `Q` is the front end's quota for a client.
#[derive(Clone)]
pub struct Slots<Q> {
    limits: ConnectionLimits,
    of_port: Arc<Semaphore>,
    clients: Arc<Mutex<HashMap<IpAddr, Weak<Client<Q>>>>>,
}

/// What the connections from one address share.
struct Client<Q> {
    connections: Arc<Semaphore>,
    quota: Q,
}

/// One connection's place within the limits. Dropping the slot frees the place.
pub(super) struct ClientSlot<Q> {
    client: Arc<Client<Q>>,
    _of_client: OwnedSemaphorePermit,
    _of_port: OwnedSemaphorePermit,
}

impl<Q: Default> Slots<Q> {
    pub fn new(limits: ConnectionLimits) -> Self {
        Self { limits, of_port: Arc::new(Semaphore::new(limits.in_all)), clients: Arc::default() }
    }

    /// `None` if the client or the port has as many connections as it may.
    pub(super) fn take(&self, from: IpAddr) -> Option<ClientSlot<Q>> {
        let mut clients = self.clients.lock();
        if clients.len() > 2 * self.limits.in_all {
            clients.retain(|_, client| client.strong_count() > 0);
        }
        let client = clients.get(&from).and_then(Weak::upgrade).unwrap_or_else(|| {
            let connections = Arc::new(Semaphore::new(self.limits.per_client));
            Arc::new(Client { connections, quota: Q::default() })
        });
        clients.insert(from, Arc::downgrade(&client));
        Some(ClientSlot {
            _of_client: client.connections.clone().try_acquire_owned().ok()?,
            _of_port: self.of_port.clone().try_acquire_owned().ok()?,
            client,
        })
    }
}

impl<Q> ClientSlot<Q> {
    pub(super) fn quota(&self) -> &Q {
        &self.client.quota
    }
}
