//! The calls that log in, and that manage users, roles and tokens.

use super::params::{boolean, integer, string};
use super::route::Handler::{Now, Slow};
use super::route::Needs::{self, Custom, Nothing, On};
use super::route::{Route, route};
use super::{acl, formats, login, users};

pub(super) fn all() -> Vec<Route> {
    const DEFINE_ROLES: Needs = On("/access", "Sys.Modify");
    const MANAGE_USER: Needs = Custom(users::may_manage);
    const MANAGE_TOKENS: Needs = Custom(users::may_manage_tokens);
    let of_user = |call, needs, handler| route(call, needs, Now(handler)).with_length("userid", 64);
    let expire = || integer("expire").min(0);
    vec![
        route("GET /access/ticket", Nothing, Now(|_, _| Ok(serde_json::Value::Null))).unprotected(),
        route("POST /access/ticket", Nothing, Slow(|request| Box::pin(login::create_ticket(request))))
            .taking([string("username").length(64).required(), string("password").required()])
            .taking([string("realm").length(32), string("path").length(64), string("privs").length(64)])
            .taking([string("otp"), string("tfa-challenge"), boolean("new-format")]),
        route("POST /access/users", MANAGE_USER, Now(users::create))
            .taking([string("userid").length(64).format(formats::user_id).required()])
            .taking([
                string("comment").length(2048),
                string("email").length(254),
                string("password").length(64),
            ])
            .taking(["firstname", "lastname"].map(|name| string(name).length(1024)))
            .taking([boolean("enable"), expire(), string("groups"), string("keys")]),
        of_user("GET /access/users/{userid}", Custom(users::may_read), users::read).unprotected(),
        of_user("DELETE /access/users/{userid}", MANAGE_USER, users::delete),
        of_user("GET /access/users/{userid}/token", MANAGE_TOKENS, users::tokens).unprotected(),
        of_user("POST /access/users/{userid}/token/{tokenid}", MANAGE_TOKENS, users::create_token).taking([
            string("comment"),
            expire(),
            boolean("privsep"),
        ]),
        of_user("DELETE /access/users/{userid}/token/{tokenid}", MANAGE_TOKENS, users::delete_token),
        route("POST /access/roles", DEFINE_ROLES, Now(acl::create_role))
            .taking([string("roleid").format(formats::role_id).required(), string("privs")]),
        route("GET /access/roles/{roleid}", Nothing, Now(acl::read_role)).unprotected(),
        route("PUT /access/roles/{roleid}", DEFINE_ROLES, Now(acl::update_role))
            .taking([string("privs"), boolean("append")]),
        route("DELETE /access/roles/{roleid}", DEFINE_ROLES, Now(acl::delete_role)),
        route("GET /access/acl", Nothing, Now(acl::list)).unprotected(),
        route("PUT /access/acl", Custom(acl::may_update), Now(acl::update))
            .taking(["path", "roles"].map(|name| string(name).required()))
            .taking(["groups", "tokens", "users"].map(string))
            .taking(["delete", "propagate"].map(boolean)),
    ]
}
