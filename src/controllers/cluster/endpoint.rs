//! The control-plane endpoint, where it is ours to fill in.

use serde_json::json;

use crate::{
    api::{PveCluster, State},
    controllers::{Context, Result, addresses, objects},
};

pub fn claim_name(cluster: &PveCluster) -> String {
    addresses::claim_name(cluster, "endpoint")
}

/// Takes the host from its pool, and fills in the default port: Cluster API copies only a whole endpoint.
pub async fn ensure(context: &Context, cluster: &mut PveCluster) -> Result<Result<(), State>> {
    let given = cluster.spec.control_plane_endpoint.clone().unwrap_or_default();
    let host = match (given.host(), &cluster.spec.control_plane_endpoint_from_pool) {
        (Some(host), _) => host.to_owned(),
        (None, Some(pool)) => match addresses::claim(context, cluster, &claim_name(cluster), pool).await? {
            Ok(allocation) => allocation.address.addr().to_string(),
            Err(state) => return Ok(Err(state)),
        },
        // A hosted control plane brings its own.
        (None, None) => return Ok(Ok(())),
    };
    if given.host().is_none() || given.port != Some(given.port()) {
        let change = json!({"spec": {"controlPlaneEndpoint": {"host": host, "port": given.port()}}});
        objects::patch(&context.api(cluster), cluster, change).await?;
    }
    Ok(Ok(()))
}

pub async fn release(context: &Context, cluster: &PveCluster) -> Result<()> {
    addresses::release(context, cluster, &claim_name(cluster)).await
}
