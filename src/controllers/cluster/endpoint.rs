//! The control-plane endpoint, where it is ours to fill in.

use serde_json::json;

use crate::{
    api::{PveCluster, State},
    controllers::shared::{
        Context, Result,
        addresses::{self, endpoint_claim},
        objects,
    },
};

/// Takes the host from its pool, and fills in the default port: Cluster API copies only a whole endpoint.
pub async fn ensure(context: &Context, cluster: &mut PveCluster) -> Result<Result<(), State>> {
    let given = cluster.spec.control_plane_endpoint.clone().unwrap_or_default();
    let host = match (given.host(), &cluster.spec.control_plane_endpoint_from_pool) {
        (Some(host), None) => host.to_owned(),
        (Some(host), Some(_)) => {
            addresses::adopt(context, cluster, &endpoint_claim(cluster)).await?;
            host.to_owned()
        }
        (None, Some(pool)) => match addresses::claim(context, cluster, &endpoint_claim(cluster), pool).await?
        {
            Ok(allocation) => allocation.address.addr().to_string(),
            Err(state) => return Ok(Err(state)),
        },
        // A hosted control plane brings its own endpoint.
        (None, None) => return Ok(Ok(())),
    };
    if given.host().is_none() || given.port != Some(given.port()) {
        let change = json!({"spec": {"controlPlaneEndpoint": {"host": host, "port": given.port()}}});
        objects::patch(&context.api(cluster), cluster, change).await?;
    }
    Ok(Ok(()))
}
