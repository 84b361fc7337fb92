use super::*;

impl Api {
    async fn log_in(&self, params: Value) -> Reply {
        self.post("/access/ticket", params).await
    }

    async fn status_with(&self, login: &Value) -> u16 {
        let cookie = format!("PVEAuthCookie={}", login["ticket"].as_str().unwrap());
        let request = http::Request::get("/api2/json/version").header("cookie", cookie);
        self.send(request.body(Bytes::new()).unwrap()).await.status
    }
}

#[tokio::test(start_paused = true)]
async fn a_ticket_opens_nothing_before_the_second_factor_or_after_two_hours() {
    let mut world = World::default();
    world.users[0].totp = Some("123456".into());
    world.users[0].recovery_keys = vec!["aaaa-bbbb".into()];
    let api = Api::of(world);

    let half =
        api.log_in(json!({"username": "root", "realm": "pam", "password": ROOT_PASSWORD})).await.data();
    assert_eq!((&half["NeedTFA"], api.status_with(&half).await), (&json!(1), 401));
    let answer = |challenge: &Value, response| {
        api.log_in(json!({"username": "root@pam", "tfa-challenge": challenge, "password": response}))
    };
    for wrong in ["123456", "totp:654321", ROOT_PASSWORD] {
        assert_eq!(answer(&half["ticket"], wrong).await.error(), (401, "authentication failure"));
    }
    assert_eq!(answer(&json!("PVE:!tfa!forged"), "totp:123456").await.status, 401);
    assert_eq!(answer(&half["ticket"], "recovery:aaaa-bbbb").await.status, 200);
    assert_eq!(answer(&half["ticket"], "recovery:aaaa-bbbb").await.status, 401);

    let whole = answer(&half["ticket"], "totp:123456").await.data();
    assert_eq!(api.status_with(&whole).await, 200);
    sleep(seconds(2 * 3600)).await;
    assert_eq!(api.status_with(&whole).await, 401);
}

#[tokio::test]
async fn a_separated_token_has_what_both_it_and_its_user_are_granted() {
    let api = Api::instant(Version::V9);
    api.post("/access/users", json!({"userid": "a@pve"})).await.data();
    api.post("/access/roles", json!({"roleid": "Look", "privs": "VM.Audit,Sys.Audit"})).await.data();
    api.post("/access/users/a@pve/token/apart", json!({})).await.data();
    api.put("/access/acl", json!({"path": "/vms", "users": "a@pve", "roles": "Look"})).await.data();
    assert_eq!(api.sim.token("a@pve!apart").unwrap().acl, [].into());

    api.put("/access/acl", json!({"path": "/", "tokens": "a@pve!apart", "roles": "Administrator"}))
        .await
        .data();
    let expected = Token::default().grant("/vms", &["VM.Audit", "Sys.Audit"]);
    assert_eq!(api.sim.token("a@pve!apart").unwrap().acl, expected.acl);
}
