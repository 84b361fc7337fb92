//! Lives that no fault disturbs.

use serde_json::json;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn machines_from_a_template_and_an_image_come_up_and_leave_nothing() {
    let rig = Rig::new(world());
    rig.add_cluster("c", json!({"controlPlaneEndpointFromPool": from_pool("vips")}));
    let network = json!({"interfaces": [{"bridge": "vmbr0", "addressesFromPools": [from_pool("lan")]}]});
    rig.add_control_plane("c", "cloned", network);
    rig.add_machine("c", "imported", image());
    rig.run_until(mins(2), |rig| rig.is_ready("cloned") && rig.is_ready("imported")).await;
    rig.finish().await;
    assert_eq!((rig.vms_made("cloned"), rig.vms_made("imported")), (1, 1));
}
