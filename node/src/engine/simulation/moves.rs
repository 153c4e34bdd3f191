//! The moves' executor, and the target's side, over a network that loses, delays and repeats messages.

use std::rc::Rc;

use aenv_statemachine::{
    Actor, Afterwards, Arrival, Command, Destination, MoveCommand, MoveEffect, OpId, Passport, Phase, Release,
};

use super::{
    host::failure,
    process::{Mailbox, Site, pause},
    sandboxes::bring_in,
};

#[derive(Clone)]
struct Delivery {
    op: OpId,
    release: Release,
    passport: Passport,
}

/// Every delivery that was ever sent, with its target.
#[derive(Default)]
pub(super) struct Network(Vec<(usize, Delivery)>);

pub(super) fn address(n: usize, port: u8) -> Destination {
    Destination { node: n.to_string(), url: format!("http://{n}:{port}") }
}

/// Nothing, if the message or its answer is lost, or its sender's patience runs out.
async fn call<T: 'static, F>(site: &Site, to: &Destination, handle: impl FnOnce(Site) -> F) -> Option<T>
where
    F: Future<Output = Option<T>> + 'static,
{
    let (target, mailbox) = (site.other(to.node.parse().unwrap()), Mailbox::default());
    let (answer, handling) = (mailbox.clone(), handle(target.clone()));
    (!site.fails(24)).then(|| target.spawn(async move { answer.replace(handling.await) }))?;
    while Rc::strong_count(&mailbox) > 1 && !site.fails(200) {
        pause().await;
    }
    mailbox.take().filter(|_| !site.fails(24))
}

pub(super) async fn perform(site: Site, effect: MoveEffect) -> Option<Command> {
    let report = match effect {
        MoveEffect::Offer { op, to, passport, machine, packed, .. } => {
            let (sandbox, memory_mib) =
                (passport.sandbox, (passport.afterwards != Afterwards::Rest).then_some(machine.memory_mib));
            let consider = async move |target: Site| {
                let is_there = target.with(|world| world.repository.parcels.contains_key(&(op, false)));
                let parcel = packed.then(|| is_there.then(|| std::sync::Arc::new(()) as _));
                let parcel = parcel.map_or(Some(None), |found| found.map(Some))?;
                target.submit(Actor::Node, MoveCommand::Expect { sandbox, op, memory_mib, parcel }).await.ok()
            };
            MoveCommand::Offered {
                sandbox,
                op,
                refusal: call(&site, &to, consider).await.is_none().then(failure),
            }
        }
        MoveEffect::Pack { op, ahead, sandbox } => {
            let contents = site.node(|node| node.host.export(&sandbox.checkpoint));
            pause().await;
            pause().await;
            // A parcel that is there stays as it is.
            let written = contents
                .map(|it| site.with(|world| _ = world.repository.parcels.entry((op, ahead)).or_insert(it)));
            MoveCommand::Packed {
                op,
                ahead,
                failure: (site.fails(24) || (written.is_none() && !ahead)).then(failure),
            }
        }
        MoveEffect::Deliver { op, to, passport, serial, confirmed_below } => {
            let (sandbox, release) =
                (passport.sandbox, Release { from: site.n.to_string(), serial, confirmed_below });
            // A fork gives up waiting for a child that takes this long, which chance alone seldom brings about.
            if matches!(passport.afterwards, Afterwards::Start(_)) && site.fails(4) {
                site.node(|node| node.now.0 += 60_000);
            }
            let delivery = Delivery { op, release, passport: *passport };
            site.with(|world| world.network.0.push((to.node.parse().unwrap(), delivery.clone())));
            let runs = call(&site, &to, |target| take(target, delivery)).await?;
            MoveCommand::Confirmed { sandbox, op, failure: (!runs).then(failure) }
        }
        MoveEffect::Discard { op, retract } => {
            for (sandbox, to) in retract {
                call(&site, &to, async move |target: Site| {
                    target.report(MoveCommand::Retract { sandbox, op });
                    Some(())
                })
                .await;
            }
            (!site.fails(12))
                .then(|| site.with(|world| world.repository.parcels.retain(|(it, _), _| *it != op)))?;
            pause().await;
            MoveCommand::Cleared { op }
        }
    };
    Some(report.into())
}

/// Returns whether the sandbox is there once it has had the chance to start.
async fn take(site: Site, Delivery { op, release, passport }: Delivery) -> Option<bool> {
    let sandbox = passport.sandbox;
    if !site.state(|state| state.has_taken(&release)) {
        let image = site.with(|world| {
            let contents =
                world.repository.parcels.get(&(op, false)).expect("a released sandbox has no parcel");
            world.nodes[site.n].host.import(contents, world.random.u128(..).into())
        });
        let (layers, arrival) =
            (Vec::from_iter(image.layers()), Box::new(Arrival { release, passport, image }));
        bring_in(&site, layers, MoveCommand::Arrive { op: site.id(), arrival, shared: Vec::new() })
            .await
            .ok()?;
    }
    loop {
        match site.state(|state| state.sandbox(sandbox).map(|it| it.phase.clone())) {
            Some(Phase::Creating { .. }) => pause().await,
            phase => return Some(phase.is_some()),
        }
    }
}

pub(super) fn repeat_a_delivery(site: &Site) {
    if let Some((to, delivery)) = site.with(|world| world.random.choice(&world.network.0).cloned()) {
        site.other(to).spawn(take(site.other(to), delivery));
    }
}
