//! Clients' requests and executors' steps, as futures that the seed takes turns with. Each `await`
//! is a point at which any other may run, or the node may die.

use std::{
    cell::RefCell,
    future::poll_fn,
    mem,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use aenv_statemachine::{Actor, Backoff, Command, Live, Millis};

use super::{World, name_of, node::Node};
use crate::engine::{Origin, Reply, Request, Task};

/// Where an answer is left.
pub(super) type Mailbox<T> = Rc<RefCell<Option<T>>>;

/// One node's access to the world.
#[derive(Clone)]
pub(super) struct Site {
    world: Rc<RefCell<World>>,
    pub(super) n: usize,
}

pub(super) struct Process {
    pub(super) site: Site,
    task: Option<Task>,
    work: Pin<Box<dyn Future<Output = Option<Command>>>>,
}

impl Process {
    /// Returns whether it has ended.
    pub(super) fn advance(&mut self) -> bool {
        // A node whose disk has gone down under it is dead.
        if self.site.node(|node| node.disk.is_down()) {
            return false;
        }
        let is_unwanted = self.task.as_ref().is_some_and(|it| it.unwanted.is_cancelled());
        let polled = if is_unwanted {
            Poll::Ready(None)
        } else {
            self.work.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        };
        match (polled, &self.task) {
            (Poll::Pending, _) => return false,
            (Poll::Ready(Some(report)), Some(task)) => {
                self.site.send(Request::of_node(Origin::Step(task.lane), report))
            }
            (Poll::Ready(_), Some(task)) => self.site.node(|node| node.unfinished.push(task.lane)),
            (Poll::Ready(_), None) => {}
        }
        true
    }
}

pub(super) async fn pause() {
    let mut has_paused = false;
    poll_fn(|_| if mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

impl Site {
    pub(super) fn all(world: World) -> Vec<Self> {
        let (count, world) = (world.nodes.len(), Rc::new(RefCell::new(world)));
        (0..count).map(|n| Self { world: world.clone(), n }).collect()
    }

    pub(super) fn other(&self, n: usize) -> Self {
        Self { n, ..self.clone() }
    }

    pub(super) fn with<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        change(&mut self.world.borrow_mut())
    }

    pub(super) fn node<T>(&self, change: impl FnOnce(&mut Node) -> T) -> T {
        self.with(|world| change(&mut world.nodes[self.n]))
    }

    pub(super) fn state<T>(&self, read: impl FnOnce(&Live) -> T) -> T {
        self.node(|node| read(node.state()))
    }

    pub(super) fn id<T: From<u128>>(&self) -> T {
        self.with(|world| world.random.u128(..).into())
    }

    pub(super) fn one_in(&self, count: u32) -> bool {
        self.with(|world| world.random.u32(..count) == 0)
    }

    /// Whether something goes wrong now.
    pub(super) fn fails(&self, one_in: u32) -> bool {
        self.with(|world| world.faults) && self.one_in(one_in)
    }

    pub(super) fn spawn<T>(&self, work: impl Future<Output = T> + 'static) {
        self.spawn_as(None, async {
            work.await;
            None
        });
    }

    pub(super) fn spawn_as(&self, task: Option<Task>, work: impl Future<Output = Option<Command>> + 'static) {
        self.with(|world| world.spawned.push(Process { site: self.clone(), task, work: Box::pin(work) }));
    }

    fn send(&self, request: Request<Mailbox<Reply>>) {
        self.with(|world| {
            world.seen.insert(name_of(&request.command));
            world.nodes[self.n].inbox.push(request);
        });
    }

    pub(super) fn report(&self, command: impl Into<Command>) {
        self.send(Request::of_node(Origin::Report, command.into()));
    }

    pub(super) async fn submit(&self, actor: Actor, command: impl Into<Command>) -> Reply {
        let mailbox = Mailbox::default();
        let (now, wait) = (self.node(|node| node.now), Millis(15_000));
        let patience = self.one_in(2).then_some(Backoff { wait, until: now + wait });
        self.send(Request {
            command: command.into(),
            actor,
            origin: Origin::Caller(mailbox.clone()),
            patience,
        });
        poll_fn(|_| mailbox.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}
