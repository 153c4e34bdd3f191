//! Sets of IPv4 addresses. A whole policy is worked out here, so the kernel needs only one lookup.

use std::{
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

/// An address or a CIDR, of either family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Cidr {
    address: IpAddr,
    prefix: u8,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address or a CIDR")]
pub struct NotCidr(String);

impl Cidr {
    pub(crate) const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Self {
        Self { address: IpAddr::V4(Ipv4Addr::new(a, b, c, d)), prefix }
    }

    /// Its first and last address, unless it is IPv6.
    pub(crate) fn bounds(&self) -> Option<(u32, u32)> {
        let IpAddr::V4(address) = self.address else { return None };
        let hosts = u32::MAX.checked_shr(self.prefix.into()).unwrap_or(0);
        Some((address.to_bits() & !hosts, address.to_bits() | hosts))
    }
}

impl FromStr for Cidr {
    type Err = NotCidr;

    fn from_str(text: &str) -> Result<Self, NotCidr> {
        let parse = || {
            let (address, prefix) = text.split_once('/').map_or((text, None), |(a, p)| (a, Some(p)));
            let address: IpAddr = address.parse().ok()?;
            let bits = if address.is_ipv4() { 32 } else { 128 };
            let prefix = match prefix {
                Some(digits) => digits.parse().ok().filter(|it: &u8| it.to_string() == digits)?,
                None => bits,
            };
            (prefix <= bits).then_some(Self { address, prefix })
        };
        parse().ok_or_else(|| NotCidr(text.into()))
    }
}

impl TryFrom<String> for Cidr {
    type Error = NotCidr;

    fn try_from(text: String) -> Result<Self, NotCidr> {
        text.parse()
    }
}

/// Inclusive ranges in order, of which no two touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Ranges(Vec<(u32, u32)>);

impl Ranges {
    /// Guests have no IPv6, so those entries are left out.
    pub(crate) fn of<'a>(cidrs: impl IntoIterator<Item = &'a Cidr>) -> Self {
        Self::merged(cidrs.into_iter().filter_map(Cidr::bounds).collect())
    }

    fn merged(mut ranges: Vec<(u32, u32)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }

    pub(crate) fn with(&self, other: &Self) -> Self {
        Self::merged([self.0.as_slice(), &other.0].concat())
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        self.others().with(other).others()
    }

    /// Every address that is not in the set.
    pub(crate) fn others(&self) -> Self {
        let starts = [Some(0)].into_iter().chain(self.0.iter().map(|range| range.1.checked_add(1)));
        let ends = self.0.iter().map(|range| range.0.checked_sub(1)).chain([Some(u32::MAX)]);
        Self(starts.zip(ends).filter_map(|(start, end)| start.zip(end)).collect())
    }

    pub(crate) fn contains(&self, address: Ipv4Addr) -> bool {
        self.covers(&Cidr::v4(address.octets(), 32))
    }

    pub(crate) fn covers(&self, cidr: &Cidr) -> bool {
        let Some((first, last)) = cidr.bounds() else { return false };
        let at = self.0.partition_point(|range| range.1 < last);
        self.0.get(at).is_some_and(|range| range.0 <= first)
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.0 == [(0, u32::MAX)]
    }

    pub(crate) fn as_slice(&self) -> &[(u32, u32)] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_operations_agree_with_testing_each_cidr() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut some = || -> Vec<Cidr> {
                let count = random.usize(..6);
                (0..count).map(|_| Cidr::v4(random.u32(..).to_be_bytes(), random.u8(..6))).collect()
            };
            let (a, b) = (some(), some());
            let (left, right) = (Ranges::of(&a), Ranges::of(&b));
            let (union, difference) = (left.with(&right), left.without(&right));
            assert!(difference.0.windows(2).all(|pair| pair[0].1 + 1 < pair[1].0));
            for bits in (0..32).flat_map(|block: u32| [block << 27, (block << 27).wrapping_sub(1)]) {
                let is_in = |cidrs: &[Cidr]| {
                    cidrs.iter().filter_map(Cidr::bounds).any(|(first, last)| (first..=last).contains(&bits))
                };
                assert_eq!(union.contains(bits.into()), is_in(&a) || is_in(&b));
                assert_eq!(difference.contains(bits.into()), is_in(&a) && !is_in(&b));
            }
        }
    }

    #[test]
    fn only_plain_addresses_and_prefixes_are_read() {
        assert_eq!("10.1.2.3/8".parse::<Cidr>().unwrap().bounds(), Some((0x0a00_0000, 0x0aff_ffff)));
        assert_eq!("::/0".parse::<Cidr>().unwrap().bounds(), None);
        for bad in ["", "1.2.3", "010.0.0.1", "1.2.3.4/33", "1.2.3.4/", "1.2.3.4/+8", "1.2.3.4 accept"] {
            assert!(bad.parse::<Cidr>().is_err(), "{bad}");
        }
    }
}
