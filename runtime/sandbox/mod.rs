//! Makes a session's container: its namespaces, files, user and resource limits.

mod cgroup;
mod container;
mod docker;
mod folders;
mod hierarchy;
pub mod host;
mod host_image;
mod kit;
mod native;
mod plan;
mod private_home;
mod user;

pub use container::{Container, Groundwork, Ready, Remains};
pub use docker::{GUEST, become_guest};
pub use folders::Folders;
#[cfg(feature = "kubernetes")]
pub use host_image::container_image;
pub use host_image::{host_image, stored_image};
pub use kit::own_program;
pub use native::slot;
pub use plan::Plan;
pub use private_home::{HomeSeed, plant_home, remove_copied};
pub use user::User;
