//! The launches, besides `margayLaunch`, that wait for their tenant's turn.

use margay_abi::*;

use crate::frame::Frame;
use crate::share;

pub fn cuGraphLaunch(frame: &mut Frame<'_>, exec: GraphExec, stream: Stream) -> Result {
    // SAFETY: the handles are the driver's.
    share::launch(frame.client, stream, exec.0, || unsafe {
        frame.driver().cuGraphLaunch(exec, stream)
    })
}

pub fn cuLaunch(frame: &mut Frame<'_>, function: Function) -> Result {
    // SAFETY: the handle is the driver's.
    share::launch(frame.client, Stream::LEGACY, function.0, || unsafe {
        frame.driver().cuLaunch(function)
    })
}

pub fn cuLaunchGrid(frame: &mut Frame<'_>, function: Function, grid_x: i32, grid_y: i32) -> Result {
    // SAFETY: the handle is the driver's.
    share::launch(frame.client, Stream::LEGACY, function.0, || unsafe {
        frame.driver().cuLaunchGrid(function, grid_x, grid_y)
    })
}

pub fn cuLaunchGridAsync(
    frame: &mut Frame<'_>,
    function: Function,
    grid_x: i32,
    grid_y: i32,
    stream: Stream,
) -> Result {
    // SAFETY: the handles are the driver's.
    share::launch(frame.client, stream, function.0, || unsafe {
        frame
            .driver()
            .cuLaunchGridAsync(function, grid_x, grid_y, stream)
    })
}
