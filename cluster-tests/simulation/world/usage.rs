//! The commit log counts its writer's page faults, and a slow append is logged with them. They
//! differ from run to run, so this program defines `getrusage`, and has none.

/// # Safety
///
/// `usage` must be valid for a write.
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrusage(_: libc::c_int, usage: *mut libc::rusage) -> libc::c_int {
    // SAFETY: the caller's promise, and all its fields are integers.
    unsafe { usage.write_bytes(0, 1) };
    0
}
