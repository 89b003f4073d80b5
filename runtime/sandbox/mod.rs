//! Makes a session's container: its namespaces, files, user and resource limits.

mod cgroup;
mod hierarchy;
pub mod host;
mod image;
mod mounts;
mod native;
mod private_home;
mod protect;
mod rootfs;
mod user;

pub use cgroup::remove_cgroups;
pub use image::host_image;
pub use native::{Container, Folders, Groundwork, Mounted, Plan};
pub use private_home::{HomeSeed, plant_home, remove_copied};
pub use user::User;
