//! Publishing a snapshot's root disk as an overlaybd image.

use aenv_layerstore::{lazy::Lazy, pull::Progress};
use aenv_oci::image::RunConfig;
use aenv_statemachine::Snapshot;
use tokio::sync::watch;

use super::{ImageCache, StorageError};
use crate::secrets::Secrets;

impl ImageCache {
    /// Returns the image's name, with its digest.
    pub(crate) async fn push(
        &self,
        secrets: &Secrets,
        lazy: &Lazy,
        snapshot: &Snapshot,
        target: &str,
        progress: watch::Sender<Progress>,
    ) -> Result<String, StorageError> {
        let (image, _flushed) = self.layers.disks_of(snapshot).await?;
        let layers = image.disks.into_iter().next().map(|root| root.layers).unwrap_or_default();
        let (mut config, context) = (RunConfig::default(), snapshot.context.clone().unwrap_or_default());
        (config.env, config.labels) = (secrets.variables_of(snapshot)?.of_image, context.labels);
        (config.user, config.workdir) = (context.user, context.workdir);
        (config.ports, config.volumes) = (context.ports, context.volumes);
        let paths = self.layers.home.chain(&layers);
        Ok(self.images.push(lazy, &paths, &config, target, None, progress).await?)
    }
}
