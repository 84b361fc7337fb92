//! What an administrator makes for a token: users, roles, grants, pools and storages. All but making the token
//! itself can be repeated.

use http::Method;
use secrecy::SecretString;
use serde::{Deserialize, de::IgnoredAny};

use super::{Client, ErrorKind, Request, Result, scalar};

const TOKEN_ROUTE: &str = "/access/users/{userid}/token/{tokenid}";

/// One role of one user, group or token on one path.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct AclEntry {
    pub path: String,
    #[serde(rename = "ugid")]
    pub holder: String,
    #[serde(rename = "roleid")]
    pub role: String,
    #[serde(default, rename = "propagate", deserialize_with = "scalar::flag")]
    pub propagates: bool,
}

impl Client {
    pub(crate) async fn add_user(&self, user: &str, comment: &str) -> Result<()> {
        self.add(Request::post("/access/users").param("userid", user).param("comment", comment))
            .await
            .map(drop)
    }

    /// Deletes a user with its tokens and rights. One that is gone already is no error.
    pub(crate) async fn delete_user(&self, user: &str) -> Result<()> {
        match self.call(Request::new(Method::DELETE, "/access/users/{userid}").arg(user)).await {
            Err(error) if error.message.contains("no such user") => Ok(()),
            result => result,
        }
    }

    pub(crate) async fn add_pool(&self, pool: &str) -> Result<()> {
        self.add(Request::post("/pools").param("poolid", pool)).await.map(drop)
    }

    /// Adds a directory on every host as a storage, and says whether it is new. One under `mount` is shared, and is
    /// offline on a host where that is not mounted, so that nothing is written to the root disk in its place.
    pub(crate) async fn add_directory(
        &self,
        name: &str,
        path: &str,
        content: &str,
        mount: Option<&str>,
    ) -> Result<bool> {
        let request = Request::post("/storage").param("storage", name).param("type", "dir");
        let request = request.param_if("shared", mount.map(|_| 1)).param_if("is_mountpoint", mount);
        self.add(request.param("path", path).param("content", content)).await
    }

    /// Makes the role, or adds the privileges to those that it has.
    pub(crate) async fn add_role(&self, role: &str, privileges: &[&str]) -> Result<()> {
        let privileges = privileges.join(",");
        if self.add(Request::post("/access/roles").param("roleid", role).param("privs", &privileges)).await? {
            return Ok(());
        }
        let request = Request::new(Method::PUT, "/access/roles/{roleid}").arg(role);
        self.call(request.param("privs", privileges).param("append", 1)).await
    }

    /// Makes something, and says whether it is new.
    async fn add(&self, request: Request) -> Result<bool> {
        let is_there = |text: &str| text.ends_with("already exists") || text.ends_with("already defined");
        match self.call::<IgnoredAny>(request).await {
            Err(error) if error.kind == ErrorKind::Other && is_there(&error.message) => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub(crate) async fn acl(&self) -> Result<Vec<AclEntry>> {
        self.call(Request::get("/access/acl")).await
    }

    pub(crate) async fn grant(&self, user: &str, path: &str, roles: &[&str], propagate: bool) -> Result<()> {
        let request = Request::new(Method::PUT, "/access/acl").param("path", path).param("users", user);
        self.call(request.param("roles", roles.join(",")).param("propagate", u8::from(propagate))).await
    }

    /// The names of a user's tokens. A user that does not exist has none.
    pub(crate) async fn token_names(&self, user: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Row {
            tokenid: String,
        }
        match self.call::<Vec<Row>>(Request::get("/access/users/{userid}/token").arg(user)).await {
            Err(error) if error.message.starts_with("no such user") => Ok(Vec::new()),
            rows => Ok(rows?.into_iter().map(|row| row.tokenid).collect()),
        }
    }

    /// Makes a token that has its user's privileges, and returns the secret, which Proxmox never shows again.
    pub(crate) async fn add_token(&self, user: &str, name: &str) -> Result<SecretString> {
        #[derive(Deserialize)]
        struct Reply {
            value: String,
        }
        let reply: Reply =
            self.call(Request::post(TOKEN_ROUTE).arg(user).arg(name).param("privsep", 0)).await?;
        Ok(reply.value.into())
    }

    /// Deletes a token. One that is gone already is no error.
    pub(crate) async fn delete_token(&self, user: &str, name: &str) -> Result<()> {
        match self.call(Request::new(Method::DELETE, TOKEN_ROUTE).arg(user).arg(name)).await {
            Err(error)
                if ["no such token", "no such user"].iter().any(|it| error.message.starts_with(it)) =>
            {
                Ok(())
            }
            result => result,
        }
    }
}
