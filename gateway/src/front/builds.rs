//! A build, its uploads and its log are on one node, which each of its calls must find.
//!
//! Builds of one name go to one node, where its steps are cached. Since nodes come and go, that is
//! only the first place to look.

use aenv_protocol::{
    api::{
        NewBuild, StartBuild, UploadLink, Verbatim, reference::normalise, routes::escape, server::own_url,
    },
    cluster::{Address, Sought},
};
use axum::{body::Body, response::Response};

use super::{ApiError, Call, Front, Reply, Result, placement::UPLOAD};
use crate::scheduler::Want;

impl Front {
    /// The request for files names no build. So a build joins one of its name that still waits for them.
    /// Failing that, it joins one that runs, whose node can tell if the two are identical.
    pub(super) async fn request_build(&self, call: &Call) -> Result<Reply> {
        let NewBuild { name, alias, .. } = call.peek();
        let (name, _) = normalise(&name.or(alias).unwrap_or_default());
        let prefer = match call.preferred_node() {
            Some(node) => Some(node),
            None => {
                let holders = self.holders(&name).await?.answers;
                let waiting = holders.iter().find(|(_, found)| found.waiting);
                match waiting.or_else(|| holders.iter().find(|(_, found)| found.building)) {
                    Some((holder, _)) => Some(holder.node.clone()),
                    None => self.home_of(&name).await?.map(|home| home.node),
                }
            }
        };
        self.place(Want { prefer, ..Want::default() }, call).await
    }

    /// Starts a build, or reads its status.
    pub(super) async fn ask_builder(&self, template: &str, build: &str, call: &Call) -> Result<Response> {
        let Some(builder) = self.builder(template, build, call).await? else {
            return self.ask_holder(template, call).await;
        };
        let image = if call.method.is_safe() { None } else { call.peek::<StartBuild>().from_image };
        if let Some(name) = image.filter(|name| name.starts_with(UPLOAD)) {
            let sought = Sought::Image { name };
            if self.search_on(&builder, &sought).await?.is_none()
                && let Some((holder, _)) = self.find(&sought, "that imported image").await?
            {
                return Err(ApiError::conflict(format!(
                    "the image was imported to node {0}, and this build is on node {1}: ask for another \
                     build with the header X-Aenv-Node: {0}",
                    holder.node, builder.node
                )));
            }
        }
        Ok(self.ask(&builder, call).await?.into())
    }

    /// The node with the build's record. The latest build, and a mere snapshot, are found by their template.
    async fn builder(&self, template: &str, build: &str, call: &Call) -> Result<Option<Address>> {
        if uuid::Uuid::try_parse(build).is_err() {
            return Ok(None);
        }
        let sought = Sought::Build { id: build.into() };
        let likely = match call.preferred_node() {
            Some(node) => self.node(&node).await.ok().map(|it| it.address),
            None => self.home_of(&normalise(template).0).await?,
        };
        if let Some(node) = likely
            && let Ok(Some(_)) = self.search_on(&node, &sought).await
        {
            return Ok(Some(node));
        }
        Ok(self.find(&sought, &format!("build {build}")).await?.map(|(builder, _)| builder))
    }

    /// The node's signed URL, at the address that this client uses, and naming that node.
    pub(super) async fn upload_link(&self, template: &str, call: &Call) -> Result<Response> {
        let origin = own_url(&self.public_url, &<_>::default(), &call.headers)?;
        let (holders, preferred) = (self.holders(template).await?, call.preferred_node());
        let ranked = holders.answers.iter().rev();
        let holder = ranked.max_by_key(|(it, found)| (found.waiting, Some(&it.node) == preferred.as_ref()));
        if holder.is_none_or(|(_, found)| !found.waiting) {
            holders.missing.rule_out(&format!("the build of {template}"))?;
        }
        let reply = match holder {
            Some((holder, _)) => self.ask(holder, call).await?,
            None => self.ask_any(call).await?,
        };
        let node = escape(&reply.node);
        reply.edit(|link: &mut Verbatim<UploadLink>| {
            link.edit(|link| {
                if let Some((_, signed)) = link.url.rsplit_once("/aenv/build-files/") {
                    link.url = format!("{origin}/aenv/build-files/{signed}&node={node}");
                }
            })
        })
    }

    /// The node checks the signature.
    pub(super) async fn upload(&self, mut call: Call, body: Body) -> Result<Response> {
        let node = call.take_parameter("node");
        let node =
            node.ok_or_else(|| ApiError::invalid("the upload URL names no node: ask a gateway for one"))?;
        Ok(self.stream(&self.node(&node).await?.address, &call, body).await?)
    }
}
