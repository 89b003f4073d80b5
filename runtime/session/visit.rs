//! A pod's side of [`super::away`]: it takes a session in, and packs it again.

use std::io::{Read, Write};
use std::path::Path;

use super::away::Luggage;
use super::{Home, Session};
use crate::error::{Context, Result};
use crate::policy::Size;
use crate::sys::fs::{self, Owner};
use crate::sys::pod::Given;
use crate::trace::{self, bundle};

impl Home {
    /// Unpacks a session, and what it needs of its user's home folder into `real_home`. See
    /// [`crate::sandbox::container_image`] for `injected`.
    pub(crate) fn receive(
        &self,
        luggage: &Luggage,
        packed: impl Read,
        real_home: &Path,
        injected: Option<&[String]>,
    ) -> Result<Session> {
        let (store, draft) = (self.store(), self.root().join("arriving"));
        bundle::unpack(packed, &draft, Some(&store), Size(u64::MAX))?;
        let header = trace::header(&draft)?;
        let session = self.session_named(header.session.parse()?);
        let unpack = || {
            // The layers keep their names, so that the trace needs no change. The newest gets every file.
            for layer in &header.base.layers {
                fs::remove_path(&store.layer(layer))?;
                std::fs::create_dir_all(store.layer_files(layer))?;
            }
            crate::workspace::build_layer(&store, &header.base, Owner(None))?;
            tar::Archive::new(&luggage.home[..]).unpack(real_home)?;
            std::fs::create_dir_all(session.folder())?;
            std::fs::rename(&draft, session.trace_path())?;
            Given::Ceilings.write(&luggage.ceilings)?;
            Given::Leases.write(&luggage.leases)?;
            Given::Secrets.write(&luggage.secrets)?;
            Given::Origin.write(&luggage.state)
        };
        unpack().context("cannot unpack the session")?;
        let image = crate::sandbox::container_image(header.image.home, injected);
        image.and_then(|image| Given::Image.write(&image)).context("cannot describe the pod's image")?;
        Ok(session)
    }
}

impl Session {
    /// Writes its bundle without the source's own files.
    pub(crate) fn send_back(&self, out: impl Write) -> Result<()> {
        self.write_bundle(out, false)
    }
}
