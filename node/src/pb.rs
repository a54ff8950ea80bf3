//! Code generated from `node/proto`.

pub mod stored {
    tonic::include_proto!("raftlog.stored");
}

pub mod peer {
    tonic::include_proto!("raftlog.peer");
}
