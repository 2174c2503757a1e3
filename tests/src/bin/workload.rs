//! What a guest's shell cannot do. Each command is a workload's, or under another name a service's.

use std::{
    env,
    fs::File,
    hint::black_box,
    io::{Read, Write},
    iter,
    net::UdpSocket,
    os::unix::fs::{FileExt, OpenOptionsExt},
    process::Command,
    thread,
    time::Duration,
};

fn main() {
    let args: Vec<_> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["write", path] => write(path),
        ["unreadable", disk, sector] => assert_unreadable(disk, sector.parse().unwrap()),
        ["fuse", folder] => serve_no_answers(folder),
        ["clock", state] => set_clock(state == "synchronized"),
        ["threads", address] => exhaust(address, || {
            thread::Builder::new()
                .stack_size(1)
                .spawn(thread::park)
                .ok()
        }),
        ["files", address] => exhaust(address, || File::open("/dev/null").ok()),
        ["memory"] => loop {
            black_box(vec![1u8; 1 << 20]).leak();
        },
        // SAFETY: it is not: the crash is what this command is for.
        ["crash"] => unsafe { black_box(16 as *mut u8).write_volatile(0) },
        _ => {}
    }
}

/// From a thread other than the first, as a program in Go mostly would.
fn write(path: &str) {
    let write = || File::create(path).and_then(|mut it| it.write_all(b"x").and(it.sync_all()));
    thread::scope(|scope| drop(scope.spawn(write).join()));
}

/// With one request, and past the page cache, which would read ahead and try again.
fn assert_unreadable(disk: &str, sector: u64) {
    #[repr(align(4096))]
    struct Aligned([u8; 512]);
    let disk = File::options()
        .read(true)
        .custom_flags(libc::O_DIRECT)
        .open(disk)
        .unwrap();
    let error = disk
        .read_at(&mut Aligned([0; 512]).0, sector * 512)
        .unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));
}

/// Keeps taking all that there is, from one datagram until the next. The guest's shell can start
/// nothing meanwhile, so the test cannot use it to end this.
fn exhaust<T>(address: &str, take: impl Fn() -> Option<T>) {
    let (socket, mut taken) = (UdpSocket::bind(address).unwrap(), Vec::new());
    socket.recv(&mut [0]).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_millis(20)))
        .unwrap();
    while socket.recv(&mut [0]).is_err() {
        taken.extend(iter::from_fn(&take));
    }
}

/// As a time daemon tells the kernel.
fn set_clock(is_synchronized: bool) {
    // SAFETY: all zeros are a valid `timex`, and the call uses only that struct.
    let result = unsafe {
        let mut state: libc::timex = std::mem::zeroed();
        state.modes = libc::ADJ_STATUS | libc::ADJ_MAXERROR;
        state.status = if is_synchronized { 0 } else { libc::STA_UNSYNC };
        libc::adjtimex(&mut state)
    };
    assert!(result >= 0);
}

/// Mounts a FUSE filesystem that takes each request after the first, and never answers.
fn serve_no_answers(folder: &str) {
    let mut fuse = File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .unwrap();
    let mut mount = Command::new("busybox");
    let options = "fd=0,rootmode=40000,user_id=0,group_id=0,allow_other";
    mount.args(["mount", "-t", "fuse", "-o", options, "stuck", folder]);
    assert!(
        mount
            .stdin(fuse.try_clone().unwrap())
            .status()
            .unwrap()
            .success()
    );
    let mut request = vec![0; 1 << 20];
    assert!(fuse.read(&mut request).unwrap() >= 16);
    // The header has the reply's size and the request's number. Then comes the version, 7.31.
    let mut reply = [0u8; 80];
    reply[8..16].copy_from_slice(&request[8..16]);
    (reply[0], reply[16], reply[20]) = (80, 7, 31);
    fuse.write_all(&reply).unwrap();
    while fuse.read(&mut request).is_ok() {}
}
