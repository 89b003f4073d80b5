//! The image that a session starts with, and keeping those that sessions need.

use std::path::Path;

use super::launch::users_home;
use super::{Home, StartOptions};
use crate::error::{Error, Result};
use crate::image::{HOST, Images, Stored};
use crate::policy::Policy;
use crate::sandbox::{self, User};
use crate::trace::Image;

impl Home {
    pub fn images(&self) -> Result<Images> {
        Ok(Images::at(self.root().join("images"), User::current()?.owner()))
    }

    /// Refuses one that a running session has, or without `force`, that any has.
    pub fn remove_image(&self, reference: &str, force: bool) -> Result<()> {
        self.images()?.remove(reference, |stored| {
            let has_it = |session: &super::Session| {
                session.header().is_ok_and(|header| header.image.digest == Some(stored.digest.to_string()))
            };
            let user = self.sessions().into_iter().find(|session| (!force || session.is_in_use()) && has_it(session));
            user.map_or(Ok(()), |session| {
                Err(Error::declined(format!("the session {} has that image", session.name))
                    .hint("remove the session; or stop it, and use --force"))
            })
        })
    }

    /// The one that `options` name, or else exactly the one that an earlier session had. `None` is the host's.
    pub(super) fn choose_image(&self, options: &StartOptions, earlier: Option<&Image>) -> Result<Option<Stored>> {
        match (options.image.as_deref(), earlier) {
            (Some(HOST), _) | (None, None) => Ok(None),
            (Some(reference), _) => self.images()?.resolve(reference, &options.telling).map(Some),
            (None, Some(image)) => self.image_of(image, true, options.telling),
        }
    }

    /// By its digest, since a name can move. With `may_fetch`, it may come from the local engine.
    pub(super) fn image_of(&self, image: &Image, may_fetch: bool, telling: fn(&str)) -> Result<Option<Stored>> {
        let Some(digest) = &image.digest else { return Ok(None) };
        // Anything else would be taken for a name, and a bundle must not choose a registry.
        digest.parse::<crate::image::Digest>().map_err(Error::new)?;
        let found =
            if may_fetch { self.images()?.resolve(digest, &telling).ok() } else { self.images()?.stored(digest)? };
        let mut found = found.ok_or_else(|| {
            Error::new(format!("it needs the image {} with the digest {digest}, which is not here", image.name))
                .hint("bring that in with `pinfold image pull` or `pinfold image import`")
        })?;
        found.name.clone_from(&image.name);
        Ok(Some(found))
    }

    pub(super) fn describe_image(&self, stored: Option<&Stored>, source: &Path, policy: &Policy) -> Result<Image> {
        match stored {
            Some(stored) => sandbox::stored_image(stored, &users_home()?, source, self.root(), policy),
            None => sandbox::host_image(&users_home()?, source, self.root(), policy),
        }
    }
}
