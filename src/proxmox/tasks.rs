//! Tasks. A call that returns one has only begun its work.

use http::Method;
use serde::{Deserialize, de::IgnoredAny};

use super::{Client, Error, ErrorKind, Host, Request, Result, Upid};

#[derive(Clone, Debug, PartialEq)]
pub enum TaskState {
    Running,
    Succeeded {
        with_warnings: bool,
    },
    Failed(Error),
    /// Its log has been pruned, so how it ended is unknown.
    Forgotten,
}

impl Client {
    pub async fn task(&self, task: &Upid) -> Result<TaskState> {
        #[derive(Deserialize)]
        struct Status {
            status: String,
            exitstatus: Option<String>,
        }
        let request = Request::get("/nodes/{node}/tasks/{upid}/status").host(&task.host()).arg(task);
        let status: Status = match self.call(request).await {
            Err(error) if error.kind == ErrorKind::NoSuchTask => return Ok(TaskState::Forgotten),
            reply => reply?,
        };
        Ok(match status.exitstatus.as_deref().unwrap_or("unexpected status") {
            _ if status.status == "running" => TaskState::Running,
            "OK" => TaskState::Succeeded { with_warnings: false },
            text if text.starts_with("WARNINGS: ") => TaskState::Succeeded { with_warnings: true },
            text => TaskState::Failed(Error::from_text(text)),
        })
    }

    pub async fn running_tasks(&self, host: &Host) -> Result<Vec<Upid>> {
        #[derive(Deserialize)]
        struct Row {
            upid: Upid,
            status: Option<String>,
        }
        let request =
            Request::get("/nodes/{node}/tasks").host(host).param("source", "active").param("limit", 500);
        let rows: Vec<Row> = self.call(request).await?;
        Ok(rows
            .into_iter()
            .filter(|row| row.status.as_deref() == Some("RUNNING"))
            .map(|row| row.upid)
            .collect())
    }

    pub async fn task_warnings(&self, task: &Upid) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Line {
            t: String,
        }
        let request =
            Request::get("/nodes/{node}/tasks/{upid}/log").host(&task.host()).arg(task).param("limit", 500);
        let lines: Vec<Line> = self.call(request).await?;
        Ok(lines.iter().filter_map(|line| line.t.strip_prefix("WARN: ")).map(str::to_owned).collect())
    }

    pub async fn abort_task(&self, task: &Upid) -> Result<()> {
        let request = Request::new(Method::DELETE, "/nodes/{node}/tasks/{upid}").host(&task.host()).arg(task);
        self.call::<IgnoredAny>(request).await.map(drop)
    }
}
