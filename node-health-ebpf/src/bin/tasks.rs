//! The tasks probe: each task that the kernel finds hung, and each start of a node's service.
//!
//! Neither comes in storms: the kernel looks for hung tasks once in minutes, and only root on the
//! host can cause a start.

#![no_std]
#![no_main]

use aya_ebpf::{
    helpers::{
        bpf_get_current_comm, bpf_get_current_uid_gid, bpf_probe_read_user_buf,
        generated::bpf_get_current_task,
    },
    macros::{map, raw_tracepoint},
    maps::RingBuf,
    programs::RawTracePointContext,
};
use node_health_common::kernel::{SERVICES, TASK_NAME_LEN, TaskRecord};
use node_health_ebpf::{globals, member, now, send, send_loss};

/// Room for 780 records. The kernel reports a task again for as long as it hangs.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(128 * 1024, 0);

// Offsets of struct members.
globals! { TASK_PID TASK_NAME TASK_THREAD_PID TASK_MM PID_LEVEL MM_ARG_START MM_ARG_END }

#[raw_tracepoint(tracepoint = "sched_process_hang")]
pub fn sched_process_hang(ctx: RawTracePointContext) -> i32 {
    match record(TaskRecord::HUNG, ctx.arg(0)) {
        Some(record) => send(&EVENTS, &record),
        None => send_loss(&EVENTS),
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub fn sched_process_exec(_: RawTracePointContext) -> i32 {
    if bpf_get_current_uid_gid() as u32 == 0 && bpf_get_current_comm().is_ok_and(is_service) {
        let _ = report_start();
    }
    0
}

#[inline(always)]
fn is_service(name: [u8; TASK_NAME_LEN]) -> bool {
    /// As numbers, so that each is compared without a loop.
    const NAMES: [u128; SERVICES.len()] = {
        let (mut names, mut index) = ([0; SERVICES.len()], 0);
        while index < names.len() {
            let (mut padded, name) = ([0; TASK_NAME_LEN], SERVICES[index].as_bytes());
            padded.split_at_mut(name.len()).0.copy_from_slice(name);
            names[index] = u128::from_ne_bytes(padded);
            index += 1;
        }
        names
    };
    NAMES.contains(&u128::from_ne_bytes(name))
}

#[inline(always)]
fn report_start() -> Option<()> {
    // SAFETY: the helper takes no argument and cannot fail.
    let task = unsafe { bpf_get_current_task() };
    if member::<u32>(member(task, &TASK_THREAD_PID)?, &PID_LEVEL)? != 0 {
        return None;
    }
    let mut record = record(TaskRecord::STARTED, task)?;
    let mm: u64 = member(task, &TASK_MM)?;
    let (start, end): (u64, u64) = (member(mm, &MM_ARG_START)?, member(mm, &MM_ARG_END)?);
    let size = (end.wrapping_sub(start) as usize).min(record.arguments.len() - 1);
    // SAFETY: the helper checks the address, and writes no more than the buffer holds.
    let _ = unsafe { bpf_probe_read_user_buf(start as *const u8, &mut record.arguments[..size]) };
    send(&EVENTS, &record);
    Some(())
}

#[inline(always)]
fn record(kind: u32, task: u64) -> Option<TaskRecord> {
    Some(TaskRecord {
        time: now(),
        kind,
        pid: member(task, &TASK_PID)?,
        name: member(task, &TASK_NAME)?,
        arguments: [0; 128],
    })
}
