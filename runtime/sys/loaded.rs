//! The shared libraries of this process.

use std::ffi::{CStr, c_int, c_void};
use std::path::PathBuf;

use crate::text::Text;

/// By the paths that the loader found them at, whose last parts are the names that it looks for.
pub fn libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record with a C string, and `found` is the vector below.
        let (name, found) = unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *found.cast::<Vec<PathBuf>>()) };
        found.push(Text::from(name.to_bytes()).as_path().into());
        0
    }
    let mut found = Vec::<PathBuf>::new();
    // SAFETY: the callback is used only during this call, while `found` is borrowed by nothing else.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut found).cast()) };
    // The program itself has no name, and the kernel's own library no path.
    found.into_iter().skip(1).filter(|path| path.is_absolute()).collect()
}
