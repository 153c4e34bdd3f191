//! A ublk device with one queue, whose thread answers in place.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use libublk::ctrl::UblkCtrlBuilder;
use libublk::io::{BufDesc, BufDescList, UblkDev, UblkQueue};
use libublk::{UblkFlags, UblkIORes, sys};

pub(super) fn serve(raw: File) -> Result<()> {
    let (size, raw) = (raw.metadata()?.len(), Arc::new(raw));
    let builder = UblkCtrlBuilder::default().name("passthrough").nr_queues(1).depth(16);
    let control = builder.io_buf_bytes(256 << 10).dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV).build()?;
    let describe = |target: &mut UblkDev| {
        target.set_default_params(size);
        Ok(())
    };
    control.run_target(
        describe,
        move |id, target: &UblkDev| answer(id, target, &raw).expect("the queue starts"),
        |control| {
            super::lend(control.get_bdev_path().as_ref());
            let _ = control.kill_dev();
        },
    )?;
    Ok(())
}

fn answer(id: u16, target: &UblkDev, raw: &File) -> Result<()> {
    let mut buffers = target.alloc_queue_io_bufs();
    let queue =
        UblkQueue::new(id, target)?.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
    while !queue.is_stopping() {
        queue.wait_and_handle_io(|queue, tag, _| {
            let (request, buffer) = (queue.get_iod(tag), buffers[usize::from(tag)].as_mut_slice());
            let (offset, len) = (request.start_sector << 9, request.nr_sectors << 9);
            let outcome = match request.op_flags & 0xff {
                sys::UBLK_IO_OP_READ => raw.read_exact_at(&mut buffer[..len as usize], offset),
                sys::UBLK_IO_OP_WRITE => raw.write_all_at(&buffer[..len as usize], offset),
                _ => raw.sync_data(),
            };
            let result = UblkIORes::Result(outcome.map_or(-libc::EIO, |()| len.cast_signed()));
            queue.complete_io_cmd_unified(tag, BufDesc::Slice(buffer), Ok(result)).expect("it has a buffer");
        });
    }
    Ok(())
}
