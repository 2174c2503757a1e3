//! The sandbox probe: follows CNI plugins from their exec to their exit.
//!
//! A plugin is a root process in the node's namespaces with `CNI_*` variables. All programs are raw
//! tracepoints, so none needs tracefs. Before Linux 5.10 a program with a tail call may call no
//! function, so all is inlined, and nothing in `exec` or `scan` may compile to `memset`.

#![no_std]
#![no_main]

use core::{mem::offset_of, ptr, slice};

use aya_ebpf::{
    Global,
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid, generated as helper},
    macros::{map, raw_tracepoint},
    maps::{Array, HashMap, PerCpuArray, ProgramArray, RingBuf},
    programs::RawTracePointContext,
};
use node_health_common::sandbox::{Header, MAX_PROCESSES, StartRecord, TEXT_LEN, TextRecord};
use node_health_ebpf::{count_lost, globals, now, send, send_loss};

/// Room for the start and exit of some 500 processes, unread.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(512 * 1024, 0);

/// Plugins and their descendants, by process id.
#[map]
static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// One more than the depth of the agent's PID namespace; 0 until `locate` has run.
#[map]
static OWN_DEPTH: Array<u32> = Array::with_max_entries(1, 0);

/// Holds `scan`.
#[map]
static NEXT: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[map]
static SCAN: PerCpuArray<Scan> = PerCpuArray::with_max_entries(1, 0);

#[map]
static TEXT: PerCpuArray<TextRecord> = PerCpuArray::with_max_entries(1, 0);

// Set at load: the inodes of the agent's namespaces, a syscall number, and then member offsets.
globals! {
    OWN_NET_NS OWN_PID_NS SYS_WRITE
    TASK_MM TASK_NSPROXY TASK_SIGNAL TASK_TGID TASK_EXIT_CODE SIGNAL_LIVE SIGNAL_EXIT_CODE
    MM_ENV_START MM_ENV_END BINPRM_FILENAME NSPROXY_NET NSPROXY_PID NET_INODE PID_NS_INODE
    PID_NS_LEVEL REGS_FD REGS_BUFFER REGS_COUNT
}

/// A step reads one variable, or `LINE - 1` bytes of a long one. The kernel allows 32 tail calls,
/// which makes 16,384 steps: enough for 32 KiB of the shortest variables.
const STEPS_PER_CALL: u32 = 512;
const MAX_CALLS: u32 = 32;
const LINE: usize = 512;

/// An environment of up to this size is first searched as a whole, which is quicker than the scan.
const SHORT_BYTES: usize = 4096;
const BLOCK_WORDS: usize = 8;

/// The scan gives up after the first call that ends this far into the environment.
const MAX_BYTES: u64 = 256 * 1024;

/// A result or an error takes one write; a shell script may take a few.
const MAX_STDOUT_WRITES: u32 = 8;

/// Stderr matters when a plugin crashes, but some plugins log there.
const MAX_STDERR_WRITES: u32 = 16;
const STDERR_LEN: u64 = 512;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    /// A hash of the container id and interface name: its own, or else its ancestor's.
    pair: u64,
    /// 1 once its start was sent. A mere fork has 0.
    reported: u64,
    stdout_writes: u32,
    stderr_writes: u32,
}

/// Lives in a map, where the verifier tracks no values: so the loop's paths merge at each step.
#[repr(C)]
struct Scan {
    at: u64,
    start: u64,
    end: u64,
    /// Nonzero while `at` is inside a long variable.
    within: u32,
    calls: u32,
    /// Where the values are in the process, or 0.
    command: u64,
    container: u64,
    interface: u64,
    plugin_folders: u64,
    args: u64,
    /// Holds other variables too, so it is never sent.
    line: [u64; LINE / 8],
    /// A copy of a short environment, which is never sent either.
    whole: [[u64; BLOCK_WORDS]; SHORT_BYTES / 8 / BLOCK_WORDS],
    record: StartRecord,
}

/// Attached for a moment, while the agent starts a thread.
#[raw_tracepoint(tracepoint = "sched_process_fork")]
pub fn locate(_: RawTracePointContext) -> i32 {
    let namespace: u64 = member(member(task(), &TASK_NSPROXY), &NSPROXY_PID);
    if member::<u32>(namespace, &PID_NS_INODE) == OWN_PID_NS.load() {
        let _ = OWN_DEPTH.set(0, member::<u32>(namespace, &PID_NS_LEVEL) + 1, 0);
    }
    0
}

/// Descent is how a helper is known that starts after its plugin has ended.
#[raw_tracepoint(tracepoint = "sched_process_fork")]
pub fn fork(ctx: RawTracePointContext) -> i32 {
    let (parent, child) = (pid(), member::<u32>(ctx.arg(1), &TASK_TGID));
    if parent != child {
        match followed(parent) {
            Some(process) => _ = follow(child, process.pair, false),
            // In case the exit of an earlier process with this id was missed.
            None => _ = PROCESSES.remove(child),
        }
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub fn exec(ctx: RawTracePointContext) -> i32 {
    if bpf_get_current_uid_gid() as u32 != 0 || !in_node_namespaces() {
        return 0;
    }
    // A wrapper that becomes the real plugin is still the same run.
    if followed(pid()).is_some_and(|process| process.reported != 0) {
        return 0;
    }
    let Some(scan) = scratch(&SCAN) else { return 0 };
    let mm: u64 = member(task(), &TASK_MM);
    scan.start = member(mm, &MM_ENV_START);
    scan.end = member(mm, &MM_ENV_END);
    if lacks_command(scan) {
        return 0;
    }
    scan.at = scan.start;
    (scan.within, scan.calls) = (0, 0);
    for value in [
        &mut scan.command,
        &mut scan.container,
        &mut scan.interface,
        &mut scan.plugin_folders,
        &mut scan.args,
    ] {
        zero(value);
    }
    scan_on(&ctx);
    0
}

/// Never attached: `exec` calls it, and it calls itself.
#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub fn scan(ctx: RawTracePointContext) -> i32 {
    let Some(scan) = scratch(&SCAN) else { return 0 };
    for _ in 0..STEPS_PER_CALL {
        let at = fresh(&scan.at);
        if at >= fresh(&scan.end) {
            report_start(&ctx, scan);
            return 0;
        }
        let read = read_text(at, &mut scan.line);
        if read <= 0 {
            give_up();
            return 0;
        }
        if scan.line[0] as u32 == u32::from_le_bytes(*b"CNI_") && fresh(&scan.within) == 0 {
            note(scan, at);
        }
        // A full line may be cut, with a NUL of the helper's own: read on from that byte.
        let full = read as u64 / LINE as u64;
        scan.within = full as u32;
        scan.at = at + read as u64 - full;
    }
    scan.calls += 1;
    if scan.at >= scan.end {
        report_start(&ctx, scan);
    } else if scan.calls < MAX_CALLS && scan.at - scan.start < MAX_BYTES {
        scan_on(&ctx);
    } else {
        give_up();
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
pub fn exit(_: RawTracePointContext) -> i32 {
    let Some(process) = followed(pid()) else {
        return 0;
    };
    let reported = process.reported != 0;
    let signal: u64 = member(task(), &TASK_SIGNAL);
    // This fires for each thread. The last two may both see none alive, but one wins the removal.
    if member::<u32>(signal, &SIGNAL_LIVE) != 0 || PROCESSES.remove(pid()).is_err() || !reported {
        return 0;
    }
    // The last thread may be one that was ending by itself, with a status of its own.
    let status = match member::<u32>(signal, &SIGNAL_EXIT_CODE) {
        0 => member(task(), &TASK_EXIT_CODE),
        status => status,
    };
    send(&EVENTS, &header(Header::EXIT, status as u16));
    0
}

/// Attached only on demand, since it slows every syscall on the machine.
#[raw_tracepoint(tracepoint = "sys_enter")]
pub fn text(ctx: RawTracePointContext) -> i32 {
    if ctx.arg::<u64>(1) != u64::from(SYS_WRITE.load()) {
        return 0;
    }
    let Some(process) = followed(pid()).filter(|process| process.reported != 0) else {
        return 0;
    };
    let registers: u64 = ctx.arg(0);
    let buffer: u64 = member(registers, &REGS_BUFFER);
    let count: u64 = member(registers, &REGS_COUNT);
    let most = TEXT_LEN as u64;
    match member::<u32>(registers, &REGS_FD) {
        1 if process.stdout_writes < MAX_STDOUT_WRITES => {
            process.stdout_writes += 1;
            send_text(header(Header::TEXT, 1), buffer, count.min(most));
            // An error may quote a long config before it comes to the cause.
            if count > most {
                let len = (count - most).min(most);
                let tail = header(Header::TEXT_TAIL, u16::from(count > 2 * most));
                send_text(tail, buffer + count - len, len);
            }
        }
        2 if process.stderr_writes < MAX_STDERR_WRITES => {
            process.stderr_writes += 1;
            send_text(header(Header::TEXT, 2), buffer, count.min(STDERR_LEN));
        }
        _ => {}
    }
    0
}

/// The node's PID namespace is the agent's own or, without `hostPID`, one above it. A pod's lies
/// beside the agent's or below it.
#[inline(always)]
fn in_node_namespaces() -> bool {
    let namespaces: u64 = member(task(), &TASK_NSPROXY);
    if member::<u32>(member(namespaces, &NSPROXY_NET), &NET_INODE) != OWN_NET_NS.load() {
        return false;
    }
    // The namespace for children is never above the process's own.
    let pids: u64 = member(namespaces, &NSPROXY_PID);
    member::<u32>(pids, &PID_NS_INODE) == OWN_PID_NS.load()
        || OWN_DEPTH
            .get(0)
            .is_some_and(|own| member::<u32>(pids, &PID_NS_LEVEL) + 1 < *own)
}

/// True if the environment is short and surely has no `CNI_COMMAND`, as with nearly every process.
///
/// Wherever that name starts, one of its first four runs of four bytes is aligned. A false match, as
/// in text that is not ASCII or in bytes left from an earlier process, only costs the scan.
#[inline(always)]
fn lacks_command(scan: &mut Scan) -> bool {
    const HALVES: u64 = 1 << 32 | 1;
    let last = scan.end.wrapping_sub(scan.start).wrapping_sub(1);
    if last >= SHORT_BYTES as u64 {
        return false;
    }
    // A mask, as in `send_text`.
    let len = (fresh(&last) & (SHORT_BYTES as u64 - 1)) + 1;
    let (to, from) = (scan.whole.as_mut_ptr().cast(), scan.start as *const _);
    // SAFETY: `len` fits in `whole`, and the helper survives a bad source.
    if unsafe { helper::bpf_probe_read_user(to, len as u32, from) } != 0 {
        return false;
    }
    // A half that matches becomes 0, and taking 1 from it sets its top bit. A comparison would be a
    // branch, and thousands of those are slow to verify.
    let mut borrows = 0;
    scan.at = scan.start;
    for block in &scan.whole {
        for bytes in block {
            for run in const { [word(b"CNI_"), word(b"NI_C"), word(b"I_CO"), word(b"_COM")] } {
                borrows |= (bytes ^ (run * HALVES)).wrapping_sub(HALVES);
            }
        }
        scan.at = fresh(&scan.at) + size_of_val(block) as u64;
        if scan.at >= fresh(&scan.end) {
            break;
        }
    }
    borrows & (HALVES << 31) == 0
}

#[inline(always)]
fn scan_on(ctx: &RawTracePointContext) {
    // SAFETY: `scan` takes the same context. The call returns only if it fails.
    unsafe { NEXT.tail_call(ctx, 0) };
    give_up();
}

#[inline(always)]
fn give_up() {
    send(&EVENTS, &header(Header::GAVE_UP, 0));
}

/// Keeps the address of the value, if the variable in `line` is one that we report.
#[inline(always)]
fn note(scan: &mut Scan, at: u64) {
    let (first, second) = (scan.line[0], scan.line[1]);
    macro_rules! when {
        ($first:literal, $second:literal, $value:ident) => {
            if first == const { word($first) }
                && second & const { u64::MAX >> (64 - 8 * $second.len()) }
                    == const { word($second) }
            {
                scan.$value = at + 8 + $second.len() as u64;
                return;
            }
        };
    }
    when!(b"CNI_COMM", b"AND=", command);
    when!(b"CNI_CONT", b"AINERID=", container);
    when!(b"CNI_IFNA", b"ME=", interface);
    when!(b"CNI_PATH", b"=", plugin_folders);
    when!(b"CNI_ARGS", b"=", args);
}

#[inline(always)]
fn report_start(ctx: &RawTracePointContext, scan: &mut Scan) {
    if scan.command == 0 {
        return;
    }
    let record = &mut scan.record;
    read_value(scan.command, &mut record.command);
    read_value(scan.plugin_folders, &mut record.plugin_folders);
    let args_len = read_value(scan.args, &mut record.args);
    let pair = read_and_hash(scan.container, &mut record.container, 0);
    let pair = read_and_hash(scan.interface, &mut record.interface, pair);
    let path: u64 = member(ctx.arg(2), &BINPRM_FILENAME);
    // SAFETY: each helper writes at most the size that it is given, and survives a bad source.
    unsafe {
        let (to, len) = (record.path.as_mut_ptr().cast(), record.path.len() as u32);
        helper::bpf_probe_read_kernel_str(to, len, path as *const _);
        helper::bpf_get_current_comm(record.name.as_mut_ptr().cast(), record.name.len() as u32);
    }
    let inherited = followed(pid()).is_some_and(|ancestor| ancestor.pair == pair);
    record.header = header(Header::START, inherited.into());
    if follow(pid(), pair, true) {
        send_part(record, offset_of!(StartRecord, args) as u64 + args_len);
    }
}

#[inline(always)]
fn send_text(header: Header, from: u64, len: u64) {
    let Some(record) = scratch(&TEXT) else { return };
    record.header = header;
    let Some(last) = len.checked_sub(1) else {
        return;
    };
    // A mask, since older verifiers lose a bound that was tested on a copy of the register.
    let len = (fresh(&last) & (TEXT_LEN as u64 - 1)) + 1;
    let to = record.text.as_mut_ptr().cast();
    // SAFETY: `len` fits in `text`, and the helper survives a bad source.
    if unsafe { helper::bpf_probe_read_user(to, len as u32, from as *const _) } == 0 {
        send_part(record, size_of::<Header>() as u64 + len);
    }
}

#[inline(always)]
fn send_part<T>(record: &T, len: u64) {
    // The verifier must see this bound, which the compiler would drop if it could prove it.
    let len = (fresh(&len) as usize).min(size_of::<T>());
    // SAFETY: the bytes lie within the record, which has no padding.
    let bytes = unsafe { slice::from_raw_parts(ptr::from_ref(record).cast::<u8>(), len) };
    if EVENTS.output::<[u8]>(bytes, 0).is_err() {
        count_lost();
    }
}

/// Copies a value, or an empty one from address 0. Returns its length with the NUL.
#[inline(always)]
fn read_value<const N: usize>(from: u64, to: &mut [u8; N]) -> u64 {
    // The helper clears all of `to` when it cannot read. Not testing `from` spares the verifier.
    read_text(from, to).max(1) as u64
}

#[inline(always)]
fn read_and_hash<const N: usize>(from: u64, to: &mut [u8; N], seed: u64) -> u64 {
    let words = to.as_mut_ptr().cast::<u64>();
    // SAFETY: the two fields that come here are 8-aligned and a whole number of words long.
    let words = unsafe { slice::from_raw_parts_mut(words, N / 8) };
    words.iter_mut().for_each(zero);
    // SAFETY: the helper writes at most `N` bytes, and survives a bad source.
    unsafe {
        helper::bpf_probe_read_user_str(words.as_mut_ptr().cast(), N as u32, from as *const _)
    };
    let mix = |hash: u64, word: &u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x100_0000_01b3);
    words.iter().fold(seed, mix)
}

/// Returns the length with the NUL, or a negative error.
#[inline(always)]
fn read_text<T>(from: u64, to: &mut T) -> i64 {
    let (to, len) = (ptr::from_mut(to).cast(), size_of::<T>() as u32);
    // SAFETY: `T` is an array of integers, the helper keeps within it, and survives a bad source.
    unsafe { helper::bpf_probe_read_user_str(to, len, from as *const _) }
}

/// An integer member of a kernel struct, or 0 if it cannot be read, which spares the verifier a branch.
#[inline(always)]
fn member<T: Default>(base: u64, offset: &Global<u32>) -> T {
    let mut value = T::default();
    let (to, len) = (ptr::from_mut(&mut value).cast(), size_of::<T>() as u32);
    let from = base + u64::from(offset.load());
    // SAFETY: any bytes are a valid integer, and the helper survives a bad source.
    unsafe { helper::bpf_probe_read_kernel(to, len, from as *const _) };
    value
}

#[inline(always)]
fn follow(pid: u32, pair: u64, reported: bool) -> bool {
    let process = Process {
        pair,
        reported: reported.into(),
        stdout_writes: 0,
        stderr_writes: 0,
    };
    let followed = PROCESSES.insert(pid, process, 0).is_ok();
    if !followed {
        send_loss(&EVENTS);
    }
    followed
}

#[inline(always)]
fn followed(pid: u32) -> Option<&'static mut Process> {
    // SAFETY: the map's slots are never freed. A race between threads can only miscount writes.
    PROCESSES.get_ptr_mut(pid).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the kernel owns the slot, not the map")]
fn scratch<T>(map: &'static PerCpuArray<T>) -> Option<&'static mut T> {
    // SAFETY: one attached program uses each map, and the kernel never nests a program on a CPU.
    map.get_ptr_mut(0).map(|slot| unsafe { &mut *slot })
}

/// A load that the compiler must really make.
#[inline(always)]
fn fresh<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid for a read.
    unsafe { ptr::read_volatile(value) }
}

/// A store that the compiler cannot merge into a `memset`.
#[inline(always)]
fn zero(word: &mut u64) {
    // SAFETY: a mutable reference is valid for a write.
    unsafe { ptr::write_volatile(word, 0) }
}

/// Up to eight bytes, as a load would give them.
const fn word(text: &[u8]) -> u64 {
    match text {
        [] => 0,
        [first, rest @ ..] => *first as u64 | word(rest) << 8,
    }
}

#[inline(always)]
fn header(kind: u16, value: u16) -> Header {
    Header {
        time: now(),
        pid: pid(),
        kind,
        value,
    }
}

#[inline(always)]
fn pid() -> u32 {
    (bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
fn task() -> u64 {
    // SAFETY: the helper takes no argument and cannot fail.
    unsafe { helper::bpf_get_current_task() }
}
