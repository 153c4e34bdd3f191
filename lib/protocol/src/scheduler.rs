//! The scheduler's gRPC service, generated from `proto/scheduler.proto`.

#![allow(missing_docs, reason = "the proto file documents what needs it")]

include!(concat!(env!("OUT_DIR"), "/aenv.scheduler.v1.rs"));
