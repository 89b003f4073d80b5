//! The parts that this binary plays for Pinfold itself, each named by a first argument that no person types.

use clap::ValueEnum;

use super::{FAILED, inside};
use crate::trace::Backend;
use crate::{sandbox, session};

/// The exit status, if there was a part to play.
pub fn play() -> Option<u8> {
    let word = |index| std::env::args_os().nth(index).and_then(|word| word.into_string().ok()).unwrap_or_default();
    let played = match word(1).as_str() {
        session::SUPERVISE => {
            session::supervise(rustix::stdio::stdin(), Backend::from_str(&word(2), false).unwrap_or_default())
        }
        session::ASKED => {
            inside::answer(&word(2));
            Ok(())
        }
        sandbox::GUEST => return Some(sandbox::become_guest() as u8),
        sandbox::slot::SLOT => sandbox::slot::keep(word(2).as_ref()),
        #[cfg(feature = "kubernetes")]
        crate::cluster::WORKER => crate::cluster::work(&word(2)),
        _ => return None,
    };
    Some(played.inspect_err(|error| super::output::error(error, false)).map_or(FAILED, |()| 0))
}
