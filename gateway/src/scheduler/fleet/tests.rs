//! Bindings and placement, with lines given by hand and a clock that is turned by hand.

use std::time::Duration;

use aenv_protocol::cluster::{Load, Platform, Status, Template, VERSION};
use tokio::time::advance;

use super::{ledger::UNSETTLED, *};
use crate::scheduler::{SchedulerError, Strategy, Want};

const NO_ROOM: Result<String, Shortfall> = Err(Shortfall::Refused(SchedulerError::NoRoom));
const INCOMPATIBLE: Result<String, Shortfall> = Err(Shortfall::Refused(SchedulerError::NoCompatibleNode));
pub(super) const STRATEGIES: [Strategy; 3] = [Strategy::LeastLoaded, Strategy::RoundRobin, Strategy::Random];

impl Fleet {
    /// The node that a sandbox is bound to.
    pub(crate) fn owner(&self, sandbox: &str) -> Option<Address> {
        let (standing, contact) = self.binding(SandboxKey::of(sandbox))?;
        matches!(standing, Standing::Owned | Standing::Rumoured).then_some(contact.address)
    }
}

pub(super) fn at(node: &str) -> Address {
    Address { node: node.into(), url: format!("http://{node}") }
}

pub(super) fn status() -> Status {
    Status {
        version: VERSION,
        ready: true,
        capacity: Load { sandboxes: 20, memory_mib: 2000 },
        default_memory_mib: 100,
        platforms: vec![Platform("kvm".into())],
        repository: Some("shared".into()),
        ..Status::default()
    }
}

fn fleet_of<const N: usize>(nodes: [(&str, Status); N]) -> Fleet {
    let fleet = Fleet::default();
    for (node, status) in nodes {
        fleet.apply(&at(node), Feed { status: Some(status), ..Feed::default() });
    }
    fleet
}

fn hold(fleet: &Fleet, node: &str, name: &str) {
    let (id, platform) = (format!("{:032x}", 0xab), Some(Platform("kvm".into())));
    let template = Template { id, name: Some(name.into()), memory_mib: 100, platform, boots: false };
    fleet.apply(&at(node), Feed { templates: vec![template], ..Feed::default() });
}

fn one() -> Want {
    Want { count: 1, ..Want::default() }
}

fn of(template: &str) -> Want {
    Want { template: Some(template.into()), ..one() }
}

/// The nodes of the shares, joined.
fn place(fleet: &Fleet, strategy: Strategy, want: &Want) -> Result<String, Shortfall> {
    Ok(fleet.reserve(strategy, want)?.shares.into_iter().map(|share| share.to.node).collect())
}

/// Where each goes, until there is no room.
fn fill(fleet: &Fleet, strategy: Strategy, want: &Want) -> String {
    std::iter::from_fn(|| place(fleet, strategy, want).ok()).collect()
}

fn owned(epoch: u64) -> Vec<Owned> {
    vec![Owned { id: "s".into(), epoch }]
}

#[test]
fn highest_epoch_wins_however_two_feeds_interleave() {
    let added = |epoch| Feed { added: owned(epoch), ..Feed::default() };
    let removed = |epoch| Feed { removed: owned(epoch), ..Feed::default() };
    for (of_a, last) in [(3, Some(at("a"))), (2, None)] {
        for order in (0u32..1 << (of_a + 2)).filter(|order| order.count_ones() == of_a) {
            let mut feeds = [("b", vec![removed(1), added(1)]), ("a", vec![added(2), removed(0), added(0)])];
            let fleet = Fleet::default();
            for turn in 0..of_a + 2 {
                let (node, lines) = &mut feeds[(order >> turn & 1) as usize];
                fleet.apply(&at(node), lines.pop().unwrap());
            }
            assert_eq!(fleet.owner("s"), last, "{order:b}");
        }
    }
}

#[test]
fn reset_drops_what_it_omits_but_not_what_has_moved_on() {
    let fleet = fleet_of([("a", status()), ("b", Status { repository: None, ..status() })]);
    let all = ["s", "gone", "kept"].map(|id| Owned { id: id.into(), epoch: 0 });
    fleet.apply(&at("a"), Feed { added: all.to_vec(), ..Feed::default() });
    fleet.apply(&at("b"), Feed { added: owned(1), ..Feed::default() });
    hold(&fleet, "a", "t:default");
    fleet.apply(&at("a"), Feed { reset: true, added: all[2..].to_vec(), ..Feed::default() });
    assert_eq!(all.map(|it| fleet.owner(&it.id)), [Some(at("b")), None, Some(at("a"))]);
    assert!(fill(&fleet, Strategy::RoundRobin, &of("t")).contains('b'));
}

#[test]
fn forgotten_node_leaves_nothing_to_the_next_in_its_slot() {
    let fleet = fleet_of([("a", status())]);
    fleet.apply(&at("a"), Feed { added: owned(0), ..Feed::default() });
    let placement = fleet.reserve(Strategy::Random, &Want { count: 5, ..one() }).unwrap();
    fleet.forget("a");
    fleet.apply(&at("b"), Feed { status: Some(status()), ..Feed::default() });
    fleet.settle(placement.reservation, &[]);
    assert_eq!((fleet.owner("s"), fill(&fleet, Strategy::Random, &one())), (None, "b".repeat(20)));
}

#[test]
fn each_strategy_has_its_order() {
    let busy = Status { load: Load { sandboxes: 1, memory_mib: 400 }, ..status() };
    let [least, turns, random] = STRATEGIES.map(|strategy| {
        fastrand::seed(1);
        fill(&fleet_of([("a", busy.clone()), ("b", status())]), strategy, &one())
    });
    assert!(least.starts_with("bbbbabab") && turns.starts_with("abababab"), "{least} {turns}");
    assert!(random[..20].contains("aa") && random[..20].contains("bb"), "{random}");
    assert_eq!([least, turns, random].map(|all| (all.matches('a').count(), all.len())), [(16, 36); 3]);
}

#[test]
fn holder_is_preferred_under_any_spelling_until_it_is_a_quarter_fuller() {
    let (id, build) = (format!("{:032x}", 0xab), format!("web:{}", uuid::Uuid::from_u128(7)));
    for spelling in ["web", "aenv/Web:default", &id, &format!("{id}:default"), &build] {
        let fleet = fleet_of([("a", status()), ("b", status())]);
        hold(&fleet, "b", "web:default");
        assert_eq!(&fill(&fleet, Strategy::LeastLoaded, &of(spelling))[..8], "bbbbbbab", "{spelling}");
    }
}

#[test]
fn unfit_node_is_never_chosen_even_if_preferred() {
    for strategy in STRATEGIES {
        let fleet = fleet_of([
            ("dead", status()),
            ("cordoned", status()),
            ("avoided", status()),
            ("starting", Status { ready: false, ..status() }),
            ("draining", Status { draining: true, ..status() }),
            ("newer", Status { version: VERSION + 1, ..status() }),
        ]);
        fleet.set_alive("dead", false);
        fleet.apply(&at("dead"), Feed::default());
        fleet.set_schedulable("cordoned", false);
        for (view, count) in fleet.nodes().into_iter().flat_map(|view| [(view.clone(), 0), (view, 1)]) {
            let want =
                Want { count, prefer: Some(view.address.node), avoid: vec!["avoided".into()], ..one() };
            assert_eq!(place(&fleet, strategy, &want), NO_ROOM);
        }
    }
}

#[test]
fn template_goes_only_where_it_can_be_had_and_restored_but_base_goes_anywhere() {
    let reach = |holder: &str, name: &str| {
        let fleet = fleet_of([
            ("a", status()),
            ("b", status()),
            ("c", Status { platforms: vec![Platform("tcg".into())], ..status() }),
            ("d", Status { repository: Some("other".into()), ..status() }),
            ("e", Status { repository: None, ..status() }),
            ("f", Status { repository: None, ..status() }),
        ]);
        hold(&fleet, holder, &format!("{name}:default"));
        let used = fill(&fleet, Strategy::LeastLoaded, &of(name));
        "abcdef".chars().filter(|node| used.contains(*node)).collect::<String>()
    };
    assert_eq!([reach("a", "web"), reach("e", "web"), reach("e", "base")], ["ab", "e", "abcdef"]);
}

#[test]
fn snapshot_goes_to_a_newer_qemu_and_a_template_that_boots_goes_to_any_other_last() {
    let platform = |version| Platform::new("qemu-kvm", version, "cpu");
    let reach = |boots| {
        let with = |version| Status { platforms: vec![platform(version)], ..status() };
        let fleet = fleet_of([("a", with("7.2.0")), ("b", with("8.2.0")), ("c", with("10.0.0"))]);
        let (name, platform) = (Some("web:default".into()), Some(platform("8.2.0")));
        let template = Template { id: "id".into(), name, memory_mib: 100, platform, boots };
        fleet.apply(&at("b"), Feed { templates: vec![template], ..Feed::default() });
        let used = fill(&fleet, Strategy::LeastLoaded, &of("web"));
        assert!(!used.trim_end_matches(['a', ' ']).contains('a'), "{used}");
        "abc".chars().filter(|node| used.contains(*node)).collect::<String>()
    };
    assert_eq!([reach(false), reach(true)], ["bc", "abc"]);
}

#[test]
fn template_on_a_dead_node_alone_is_unreachable() {
    let fleet = fleet_of(["a", "b"].map(|node| (node, Status { repository: None, ..status() })));
    hold(&fleet, "a", "web:default");
    fleet.set_alive("a", false);
    let unreachable = SchedulerError::Unreachable { node: "a".into() };
    assert_eq!(place(&fleet, Strategy::Random, &of("web")), Err(Shortfall::Refused(unreachable)));
}

#[test]
fn fork_fills_its_parents_node_and_spreads_within_its_repository_and_platform() {
    let fleet = fleet_of([
        ("a", Status { repository: None, ..status() }),
        ("b", Status { platforms: vec![], ..status() }),
        ("c", status()),
        ("p", status()),
    ]);
    let (parent, platform) = (Some("p".to_owned()), Some("kvm".into()));
    let fork = Want { memory_mib: Some(500), platform, prefer: parent.clone(), source: parent, ..one() };
    assert_eq!(place(&fleet, Strategy::Random, &Want { count: 9, ..fork.clone() }), NO_ROOM);
    let shares = fleet.reserve(Strategy::Random, &Want { count: 6, ..fork }).unwrap().shares;
    assert_eq!(
        shares.into_iter().map(|it| (it.to, it.count)).collect::<Vec<_>>(),
        [(at("p"), 4), (at("c"), 2)]
    );
    let moving = Want { source: Some("a".into()), avoid: vec!["a".into()], ..one() };
    assert_eq!(place(&fleet, Strategy::Random, &moving), INCOMPATIBLE);
}

#[test]
fn build_needs_no_room_and_absurd_sizes_find_none() {
    let fleet = fleet_of([("a", status())]);
    let absurd = Want { count: u32::MAX, memory_mib: Some(u64::MAX), ..one() };
    assert_eq!(place(&fleet, Strategy::Random, &absurd), NO_ROOM);
    fleet.reserve_on("a", &absurd).unwrap();
    assert_eq!(place(&fleet, Strategy::Random, &one()), Err(Shortfall::Reserved));
    assert_eq!(place(&fleet, Strategy::Random, &Want::default()), Ok("a".into()));
}

#[tokio::test(start_paused = true)]
async fn room_is_held_until_the_feed_shows_the_sandbox_or_the_gateway_is_taken_for_dead() {
    let fleet = fleet_of([("a", status())]);
    let all = Want { memory_mib: Some(2000), ..one() };
    let reserve = || fleet.reserve(Strategy::Random, &all).map(|it| it.reservation);
    fleet.settle(reserve().unwrap(), &[("s".into(), at("a"))]);
    fleet.apply(&at("a"), Feed { added: vec![Owned { id: "other".into(), epoch: 0 }], ..Feed::default() });
    assert_eq!(reserve(), Err(Shortfall::Reserved));
    fleet.apply(&at("a"), Feed { added: owned(0), ..Feed::default() });

    // A resume in place is not shown by the binding that it had before.
    fleet.settle(reserve().unwrap(), &[("s".into(), at("a"))]);
    assert_eq!(reserve(), Err(Shortfall::Reserved));
    advance(ledger::UNMOVED).await;

    let abandoned = reserve().unwrap();
    advance(UNSETTLED - Duration::from_secs(1)).await;
    assert_eq!(reserve(), Err(Shortfall::Reserved));
    advance(Duration::from_secs(1)).await;
    reserve().unwrap();
    fleet.settle(abandoned, &[]);
    assert_eq!(reserve(), Err(Shortfall::Reserved));
}
