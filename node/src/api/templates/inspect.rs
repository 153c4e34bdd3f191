//! What Inspect's E2B back end takes for granted. Its templates are known by their names.
//!
//! | Inspect | So |
//! |---|---|
//! | Builds for every sample, all at once, and fails a sample on 409 | Its identical builds share one result. It starts none by its ID, so none is retained for long |
//! | Takes a name that exists for one that is built | Its creates wait for the build |
//! | Installs Docker for Compose, and leaves starting it to E2B's systemd | That template's start command is `dockerd` |

use aenv_protocol::api::StartBuild;
use aenv_statemachine::State;

use crate::{api::reference::resolve, engine::Handle};

const START_DOCKER: &str = "exec sudo sh -c 'exec dockerd >>/var/log/dockerd.log 2>&1'";
/// Inspect gives this 10 s in each sandbox, which then has the client and its plugins in memory already.
const DOCKER_IS_READY: &str = "sudo docker info";

pub(super) fn complete(template: &str, body: &mut StartBuild) {
    let commands = [&body.start_cmd, &body.start_shell, &body.ready_cmd, &body.ready_shell];
    let is_unset =
        commands.iter().all(|it| it.is_none()) && body.start_args.is_none() && body.ready_port.is_none();
    if template.starts_with("inspect-dind-") && is_unset {
        (body.start_cmd, body.ready_cmd) = (Some(START_DOCKER.into()), Some(DOCKER_IS_READY.into()));
    }
}

/// Returns once `reference` can start, or no build of `template` is under way.
pub(in crate::api) async fn await_build(engine: &Handle, template: &str, reference: &str) {
    let is_coming = |state: &State| state.unfinished_builds().any(|it| it.order.name == template);
    engine.until(|state| (resolve(state, reference).is_ok() || !is_coming(state)).then_some(())).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_is_started_only_where_the_build_has_no_command_of_its_own() {
        let start_cmd = |mut body: StartBuild| {
            complete("inspect-dind-a", &mut body);
            body.start_cmd
        };
        assert_eq!(start_cmd(StartBuild::default()).as_deref(), Some(START_DOCKER));
        assert_eq!(start_cmd(StartBuild { start_shell: Some("a".into()), ..StartBuild::default() }), None);
        assert_eq!(start_cmd(StartBuild { ready_shell: Some("a".into()), ..StartBuild::default() }), None);
    }
}
