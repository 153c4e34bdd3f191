//! Choosing a node for new work, and another if that one has done nothing.
//!
//! | The node | Then |
//! |---|---|
//! | Answers `NO_ROOM` | Another is tried, and takes over the idempotency key |
//! | Lacks the template, which others have | One of those is tried, in the same way |
//! | Has refused another request under the key's claim | The key is followed to where that one took it, or bound anew |
//! | Was never reached | Another is tried, unless the key is bound to this one: an earlier request may have reached it |
//! | Broke off | The outcome is unknown, and nothing is repeated |

use aenv_protocol::{
    api::{
        NewColdSandbox, NewSandbox, SANDBOX_ID_HEADER, SandboxOptions, idempotency_key, reference::is_image,
        routes::GetStatus,
    },
    cluster::{Address, CLAIM_HEADER, CLAIM_SPENT, Sought},
};
use aenv_proxy::Replay;
use axum::{body::Body, response::Response};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{ApiError, Call, Front, Reply, Result, gather::no_node, reserved::Placed};
use crate::scheduler::{SchedulerError, Want};

const MOST_NODES_TRIED: usize = 10;
const MOST_REMEMBERED: usize = 10_000;
/// Starts the name of an imported image, which no other node can fetch.
pub(super) const UPLOAD: &str = "upload:";

fn one_sandbox(call: &Call, options: &SandboxOptions) -> Want {
    // A size that no node takes is for a node to refuse, and is no lack of room.
    let memory_mib = options.memory_mb.and_then(|it| it.0.try_into().ok());
    let memory_mib = memory_mib.filter(|mib| (128..=1 << 20).contains(mib));
    Want { memory_mib, count: 1, prefer: call.preferred_node(), ..Want::default() }
}

impl Front {
    pub(super) async fn create(&self, call: &Call) -> Result<Reply> {
        let NewSandbox { template_id, options } = call.peek();
        let template = Some(template_id).filter(|it| (1..=1024).contains(&it.len()));
        let mut want = Want { template, ..one_sandbox(call, &options) };
        let (vcpus, memory) = (options.cpu_count.map(|it| it.0), options.memory_mb.map(|it| it.0));
        let is_plain = vcpus.is_none() && memory.is_none();
        let Some(name) = want.template.as_ref().filter(|name| !is_plain || is_image(name)) else {
            return self.place(want, call).await;
        };
        // A node may have to make a template for it. Until one has, all who ask go to the same one.
        let subject = format!("{name} {} {}", json!(vcpus), json!(memory));
        if want.prefer.is_none() && !self.started.lock().contains(&subject) {
            want.prefer = self.home_of(&subject).await?.map(|home| home.node);
        }
        let reply = self.place(want, call).await?;
        if reply.status.is_success() {
            let mut started = self.started.lock();
            if started.len() == MOST_REMEMBERED {
                started.clear();
            }
            started.insert(subject);
        }
        Ok(reply)
    }

    pub(super) async fn create_cold(&self, call: &Call) -> Result<Reply> {
        let body: NewColdSandbox = call.peek();
        let mut want = one_sandbox(call, &body.options);
        let drives = body.attached_drives.iter().flatten().map(|it| &it.source.image);
        let images = Vec::from_iter([&body.image].into_iter().chain(drives));
        let kept = |name: &str| Sought::Image { name: name.into() };
        if let Some(upload) = images.iter().find(|name| name.starts_with(UPLOAD)) {
            if let Some((holder, _)) = self.find(&kept(upload), "that imported image").await? {
                want.avoid = self.all_but(std::slice::from_ref(&holder.node)).await?;
            }
        } else if let (None, Some(pulled)) =
            (&want.prefer, images.first().filter(|it| it.contains("@sha256:")))
        {
            // Any other node can pull the same digest.
            want.prefer = self.find(&kept(pulled), "").await.ok().flatten().map(|(holder, _)| holder.node);
        }
        self.place(want, call).await
    }

    pub(super) async fn place(&self, mut want: Want, call: &Call) -> Result<Reply> {
        let (key, mut unreached) = (idempotency_key(&call.headers)?, None);
        for _ in 0..MOST_NODES_TRIED {
            let mut asked = Want { key: key.clone(), ..want.clone() };
            if key.is_some() {
                asked.prefer = self.answering(&want).await.or(asked.prefer);
            }
            let Placed { mut shares, room, claim } = match self.schedule(asked).await {
                Ok(placement) => placement,
                Err(SchedulerError::NoRoom) if let Some(refusal) = self.never_fits(&want).await => {
                    return Err(refusal);
                }
                Err(error) => {
                    return Err(unreached.filter(|_| want.refused.is_empty()).unwrap_or(error.into()));
                }
            };
            let to = shares.swap_remove(0).to;
            let mut call = call.clone();
            if let Some(claim) = claim.as_ref().and_then(|it| it.parse().ok()) {
                call.headers.insert(CLAIM_HEADER, claim);
            }
            let answer = self.ask(&to, &call).await;
            let created = answer.as_ref().ok().and_then(|reply| reply.header(SANDBOX_ID_HEADER));
            room.settle(created.map(|id| (id.into(), to.clone())));
            match answer {
                Ok(reply) if reply.is_no_room() => want.refused.push(to.node),
                Ok(reply) if reply.is_not_found() && self.narrow(&mut want, &to).await? => {
                    want.refused.push(to.node)
                }
                Ok(reply) if reply.is_coded(CLAIM_SPENT) => {}
                Err(failure) if failure.is_unsent && key.is_none() => {
                    want.avoid.push(to.node);
                    unreached = Some(failure.into());
                }
                answer => return Ok(answer?),
            }
            want.spent.extend(claim);
        }
        Err(SchedulerError::NoRoom.into())
    }

    /// Harbor would wait on a 429 for room that no node will ever have.
    async fn never_fits(&self, want: &Want) -> Option<ApiError> {
        let (wanted, nodes) = (want.memory_mib?, self.scheduler.nodes().await.ok()?);
        // One that has not answered yet has no capacity, and may be the large one.
        let most = nodes.iter().map(|it| Some(it.status.capacity.memory_mib).filter(|it| *it > 0));
        let most = most.collect::<Option<Vec<_>>>()?.into_iter().max().filter(|most| wanted > *most)?;
        Some(ApiError::invalid(format!(
            "memoryMB is {wanted}, and the largest node's max_memory_mib is {most}"
        )))
    }

    /// A node that would be chosen, and has just answered. A key that is bound to a dead node waits for it.
    async fn answering(&self, want: &Want) -> Option<String> {
        let mut trial = want.clone();
        for _ in 0..MOST_NODES_TRIED {
            let to = self.choose(trial.clone()).await.ok()?;
            if self.cluster(&to, GetStatus, &[], &()).await.is_ok() {
                return Some(to.node);
            }
            trial.avoid.push(to.node);
        }
        None
    }

    /// Keeps to the other nodes that have the template, if there are any. It is not in a shared repository.
    async fn narrow(&self, want: &mut Want, lacking: &Address) -> Result<bool> {
        let Some(reference) = want.template.clone() else { return Ok(false) };
        let holders = self.search(&Sought::Template { reference }).await?.answers;
        let mut holders: Vec<_> = holders.into_iter().map(|(holder, _)| holder.node).collect();
        // A node that knows the name may lack the tag.
        let is_untried = |it: &String| *it != lacking.node && !want.refused.contains(it);
        holders.retain(is_untried);
        let others = self.all_but(&holders).await?.into_iter();
        want.avoid = others.filter(is_untried).chain(want.avoid.clone()).collect();
        Ok(!holders.is_empty())
    }

    /// A node, with nothing reserved on it.
    async fn choose(&self, want: Want) -> Result<Address, SchedulerError> {
        Ok(self.schedule(want).await?.shares.swap_remove(0).to)
    }

    /// The node where work on `subject` goes by default, so that it meets the caches of the last time.
    /// Every gateway that knows the same nodes names the same one.
    pub(super) async fn home_of(&self, subject: &str) -> Result<Option<Address>> {
        let nodes = self.scheduler.nodes().await?.into_iter();
        let open = nodes.filter(|it| it.is_open());
        let weight = |it: &Address| Sha256::new_with_prefix(&it.node).chain_update(subject).finalize();
        Ok(open.map(|it| it.address).max_by_key(weight))
    }

    /// A pull or an import, whose answer is a stream.
    pub(super) async fn fetch_image(&self, subject: &str, call: &Call, body: Body) -> Result<Response> {
        let home = self.home_of(subject).await?.map(|it| it.node);
        let (mut want, body) =
            (Want { prefer: call.preferred_node().or(home), ..Want::default() }, Replay::new(body));
        let mut unreached = None;
        while let (Some(body), ..MOST_NODES_TRIED) = (body.start(), want.avoid.len()) {
            let to = match self.choose(want.clone()).await {
                Ok(to) => to,
                Err(error) => return Err(unreached.unwrap_or(error.into())),
            };
            match self.stream(&to, call, Body::new(body)).await {
                Err(failure) if failure.is_unsent => unreached = Some(failure.into()),
                answer => return Ok(answer?),
            }
            want.avoid.push(to.node);
        }
        Err(unreached.unwrap_or_else(no_node))
    }
}

impl From<SchedulerError> for ApiError {
    fn from(error: SchedulerError) -> Self {
        match error {
            SchedulerError::NotFound => Self::not_found(error),
            SchedulerError::Unreachable { .. } => Self::unreachable(error),
            SchedulerError::NoRoom => Self::no_room(error),
            SchedulerError::NoCompatibleNode => Self::conflict(error).coded("sandbox_no_compatible_node"),
            _ => Self::unavailable(error).coded("scheduler_unavailable"),
        }
    }
}
