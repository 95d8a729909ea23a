//! The `ud` device: two UD queue pairs on each RDMA port, one for all peers' frames and one for
//! control. Its memory does not grow with the number of peers, and it needs no IP interface.

pub(crate) mod address;
mod handles;
mod ports;
mod queue;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

use tickwire_systems::device::Device;

use super::device::DatagramDevice;
use super::ports::Capacity;
use super::reliable::MIN_DATAGRAM_BYTES;
use crate::devices::Setup;
use crate::devices::verbs::fabric::{blame_locked_memory, survey};
use crate::shortage::SystemError;
use address::LocalAddress;
use handles::LocalPort;
use ports::{ControlQueues, DataQueues};
use queue::{Queue, QueueSizes};

const CONTROL_SIZES: QueueSizes =
    QueueSizes { sends: 128, receives: 256, datagram_bytes: MIN_DATAGRAM_BYTES };

/// Opens the device. It sends nothing until it dials or is dialled.
pub fn open(setup: &Setup<'_>) -> Result<Box<dyn Device>, SystemError> {
    Ok(Box::new(device(setup).map_err(blame_locked_memory)?))
}

fn device(setup: &Setup<'_>) -> Result<DatagramDevice<DataQueues>, SystemError> {
    let survey = survey(setup.settings)?;
    let eager_limit = survey.adapters[0].settings.ud.eager_limit.bytes();
    let (mut data, mut control, events) = (Vec::new(), Vec::new(), Arc::default());
    for port in survey.ports {
        let (adapter, settings) =
            (&survey.adapters[port.adapter].adapter, &survey.adapters[port.adapter].settings);
        let datagram_bytes = port.mtu.bytes();
        if datagram_bytes < MIN_DATAGRAM_BYTES {
            let name = adapter.name();
            return Err(
                format!("{name}:{}: ud needs an MTU of {MIN_DATAGRAM_BYTES}", port.number).into()
            );
        }
        let local_port = LocalPort {
            adapter: adapter.clone(),
            port,
            service_level: settings.verbs.service_levels[0],
            traffic_class: settings.verbs.traffic_class,
            events: Arc::clone(&events),
        };
        let (sends, receives) = (settings.ud.send_depth, settings.ud.receive_depth);
        data.push(Queue::new(local_port.clone(), QueueSizes { sends, receives, datagram_bytes })?);
        control.push(Queue::new(local_port, CONTROL_SIZES)?);
    }
    let capacity = |queue: &Queue| {
        let QueueSizes { receives, datagram_bytes, .. } = queue.sizes();
        // The other half is for slots that are being read, and for short datagrams.
        Capacity { datagram_bytes, buffer_bytes: receives as usize / 2 * datagram_bytes }
    };
    let (local, capacities) =
        (LocalAddress::new(setup.identity, &data, &control), data.iter().map(capacity).collect());
    let control = ControlQueues { local: local.clone(), queues: control, capacities, turn: 0 };
    let ports = DataQueues { local, queues: data, description: survey.report };
    DatagramDevice::open(setup, ports, control, eager_limit)
}
