//! The messages of envd, E2B's in-guest API. They travel by [`crate::connect`].

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The messages of `POST /process.Process/<Method>`.
#[allow(clippy::all, clippy::pedantic, reason = "generated")]
pub mod process {
    include!(concat!(env!("OUT_DIR"), "/process.rs"));
    include!(concat!(env!("OUT_DIR"), "/process.serde.rs"));
}

/// The messages of `POST /filesystem.Filesystem/<Method>`.
#[allow(clippy::all, clippy::pedantic, reason = "generated")]
pub mod filesystem {
    include!(concat!(env!("OUT_DIR"), "/filesystem.rs"));
    include!(concat!(env!("OUT_DIR"), "/filesystem.serde.rs"));
}

/// `google.protobuf.Timestamp`, which is RFC 3339 text in JSON.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Timestamp {
    /// Whole seconds since the Unix epoch.
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    /// Nanoseconds after that second; never negative.
    #[prost(int32, tag = "2")]
    pub nanos: i32,
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        jiff::Timestamp::new(self.seconds, self.nanos)
            .map_err(serde::ser::Error::custom)?
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time = jiff::Timestamp::deserialize(deserializer)?;
        let (seconds, nanos) = (time.as_second(), time.subsec_nanosecond());
        Ok(Self { seconds: seconds - i64::from(nanos < 0), nanos: nanos.rem_euclid(1_000_000_000) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_before_the_epoch_keeps_positive_nanoseconds() {
        let time = Timestamp { seconds: -1, nanos: 250_000_000 };
        let json = serde_json::to_string(&time).unwrap();
        assert_eq!(json, r#""1969-12-31T23:59:59.25Z""#);
        assert_eq!(serde_json::from_str::<Timestamp>(&json).unwrap(), time);
    }
}
