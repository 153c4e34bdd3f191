//! `POST /sandboxes-cold`: booting an image directly, with its drives.

use aenv_protocol::{
    agent::MAX_DRIVES,
    api::{Created, DiskSizeMB, NewColdSandbox, NewDrive},
};
use aenv_statemachine::{Drive, SandboxCommand, SnapshotId, Source, Spec};
use futures_util::future::try_join_all;

use super::{
    create::{Creator, Given, Inherited},
    *,
};
use crate::{
    storage::{Attached, Root, Size, Staged},
    variables::Variables,
};

const LONGEST_ID: usize = 128;
const LONGEST_PATH: usize = 1024;
/// The guest's own mounts, and AgentENV's.
const RESERVED: [&str; 6] = ["proc", "sys", "dev", "run", "agentenv", "opt/agentenv"];

pub(in crate::api) async fn create(
    caller: Caller,
    creator: Part<Creator>,
    cache: Part<ImageCache>,
    closing: State<CancellationToken>,
    request: Keyed<NewColdSandbox>,
) -> Result<Created> {
    let (body, key, limits) = (request.body()?, caller.idempotency(&request), caller.limits);
    let options = &body.options;
    let ttl = limits.timeout(options.timeout.map(|it| it.0), limits.short_timeout, 1)?;
    let machine = resized(limits.machine, options.cpu_count, options.memory_mb)?;
    let root_size = size(body.disk_size_mb)?.unwrap_or(Size::Default);
    let wanted = body.attached_drives.as_deref().unwrap_or_default();
    let drives = drives(wanted)?;
    let names = [&body.image].into_iter().chain(wanted.iter().map(|drive| &drive.source.image));
    names.clone().try_for_each(|name| check_image_name(name))?;
    // Of the two spellings, one that says `false` holds.
    let internet = body.allow_internet_access.into_iter().chain(options.allow_internet_access).min();
    let spec = |inherited| creator.spec(&caller, options, Given { ttl, internet, inherited });
    // Whatever can be refused is, before anything is pulled.
    spec(Inherited::default())?;

    let (sandbox, op, owner) = (new_id(), caller.op, caller.view.owner());
    let command = |source, spec, key| SandboxCommand::Create { sandbox, op, owner, source, spec, ttl, key };
    let outcome = if caller.is_repeating(&key) {
        caller.try_submit(command(Source::Snapshot(SnapshotId::from(0)), Spec::default(), key)).await?
    } else {
        caller.check_room(machine)?;
        let pulls = names.map(|name| cache.pull(name, None, watch::Sender::default()));
        let mut images = until_closing(&closing, try_join_all(pulls)).await?;
        let root = Root { image: images.remove(0), size: root_size };
        let drives =
            images.into_iter().zip(drives).map(|(image, (drive, size))| Attached { image, size, drive });
        let Staged { image, context, env, incoming } = cache.stage(root, drives.collect(), machine).await?;
        let mut spec = spec(Inherited { env: Variables::of_image(env), ..Inherited::default() })?;
        spec.context = Some(Box::new(context));
        incoming.submit(caller.actor.clone(), command(Source::Image(image), spec, key)).await?
    };
    creator.created(&caller, outcome)
}

fn size(given: Option<DiskSizeMB>) -> Result<Option<Size>> {
    let Some(mib) = given.map(|it| it.0.0) else { return Ok(None) };
    if !mib.is_multiple_of(1024) {
        return Err(ApiError::invalid("diskSizeMB must be a multiple of 1024"));
    }
    Ok(Some(Size::Exactly(u64::from(mib) << 20)))
}

fn drives(wanted: &[NewDrive]) -> Result<Vec<(Drive, Size)>> {
    if wanted.len() > MAX_DRIVES {
        return Err(ApiError::invalid(format!("a sandbox has at most {MAX_DRIVES} attachedDrives")));
    }
    let mut drives: Vec<(Drive, Size)> = Vec::new();
    for new in wanted {
        let refuse = |problem| ApiError::invalid(format!("the drive {:?} {problem}", new.drive_id));
        let drive = drive(new).map_err(refuse)?;
        if drives.iter().any(|(earlier, _)| earlier.id == drive.id) {
            return Err(refuse("is named twice"));
        }
        // Drives are mounted in order, so a later one may lie inside an earlier one.
        if drives.iter().any(|(earlier, _)| is_within(&earlier.mount_path, &drive.mount_path)) {
            return Err(refuse("would hide an earlier drive"));
        }
        let usual = if drive.read_only { Size::Free(0) } else { Size::Default };
        drives.push((drive, size(new.disk_size_mb)?.unwrap_or(usual)));
    }
    Ok(drives)
}

fn drive(new: &NewDrive) -> Result<Drive, &'static str> {
    let id = &new.drive_id;
    if !(1..=LONGEST_ID).contains(&id.len()) || id.contains('/') || id.contains(char::is_control) {
        return Err("needs a driveID of 1 to 128 bytes, without a slash");
    }
    let mount_path = new.mount_path.clone().unwrap_or_else(|| format!("/mnt/{id}"));
    let below_root = tidy(mount_path.strip_prefix('/').ok_or("needs an absolute mountPath")?)?;
    if below_root.is_empty() || RESERVED.iter().any(|path| is_within(&below_root, path)) {
        return Err("cannot be mounted at /, or in /proc, /sys, /dev, /run, /agentenv or /opt/agentenv");
    }
    if new.sub_path.as_ref().is_some_and(|path| path.starts_with('/')) {
        return Err("needs a relative subPath");
    }
    let sub_path = new.sub_path.as_deref().map(tidy).transpose()?.filter(|path| !path.is_empty());
    let (mount_path, read_only) = (format!("/{below_root}"), new.read_only.unwrap_or(true));
    Ok(Drive { id: id.clone(), mount_path, sub_path, read_only, ..Drive::default() })
}

/// A relative path, without empty parts and dots.
fn tidy(path: &str) -> Result<String, &'static str> {
    let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
    let is_odd = |c: char| c.is_control() || " ,:".contains(c);
    if path.len() > LONGEST_PATH || parts.contains(&"..") || path.contains(is_odd) {
        return Err("has a path of over 1024 bytes, or with .., a space, a comma or a colon");
    }
    Ok(parts.join("/"))
}

fn is_within(path: &str, directory: &str) -> bool {
    std::path::Path::new(path).starts_with(directory)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(fields: &[Value]) -> Result<Vec<(Drive, Size)>, String> {
        let new = |(index, fields): (usize, &Value)| {
            let mut drive = json!({ "driveID": format!("d{index}"), "source": { "image": "i" } });
            drive.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            serde_json::from_value(drive).unwrap()
        };
        drives(&fields.iter().enumerate().map(new).collect::<Vec<_>>()).map_err(|error| error.message)
    }

    #[test]
    fn drive_is_read_only_under_mnt_unless_told_otherwise() {
        let drives = check(&[json!({}), json!({ "mountPath": "//mnt/d0/./in/", "subPath": "./" })]).unwrap();
        let seen: Vec<_> =
            drives.iter().map(|(it, _)| (&*it.mount_path, it.read_only, &it.sub_path)).collect();
        assert_eq!(seen, [("/mnt/d0", true, &None), ("/mnt/d0/in", true, &None)]);
    }

    #[test]
    fn path_is_judged_by_where_it_leads() {
        for path in ["/", "/.", "//proc", "/./dev/x", "/opt//agentenv", "/a/../sys", "a", "/a b", "/a\0"] {
            assert!(check(&[json!({ "mountPath": path })]).is_err(), "{path}");
        }
        assert!(check(&[json!({ "mountPath": "/process" })]).is_ok());
        assert!(check(&[json!({ "driveID": ".." })]).is_err());
        assert!(check(&[json!({ "subPath": "../x" })]).is_err());
        assert!(check(&[json!({}), json!({ "mountPath": "/mnt" })]).unwrap_err().contains("hide"));
        assert!(
            check(&[json!({}), json!({ "driveID": "d0", "mountPath": "/x" })]).unwrap_err().contains("twice")
        );
    }
}
