//! The scheduler's gRPC service, generated from `proto/scheduler.proto`.

include!(concat!(env!("OUT_DIR"), "/aenv.scheduler.v1.rs"));
