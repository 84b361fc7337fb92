//! Tasks. A call that returns one has only begun its work.

use http::Method;
use serde::{Deserialize, de::IgnoredAny};

use super::{Client, Error, ErrorKind, Host, Request, Result, Upid, scalar, task_log};

/// How many lines of a log are read: all of a short one, and the first and last so many of a long one.
const LOG_PAGE: u64 = 500;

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
            text => {
                // How the task ended is known, so a log that cannot be read costs only words.
                let log = self.task_log(task).await.unwrap_or_default();
                let message = task_log::explain_failure(text, &log);
                TaskState::Failed(Error::new(Error::from_text(text).kind, message))
            }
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
        Ok(task_log::warnings(&self.task_log(task).await?))
    }

    async fn task_log(&self, task: &Upid) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Line {
            #[serde(default, deserialize_with = "scalar::text")]
            t: Option<String>,
        }
        let page = |start: u64| {
            let request = Request::get("/nodes/{node}/tasks/{upid}/log").host(&task.host()).arg(task);
            self.call_for_page::<Vec<Line>>(request.param("start", start).param("limit", LOG_PAGE))
        };
        let mut log = page(0).await?;
        if let Some(total) = log.total.filter(|total| *total > LOG_PAGE) {
            log.data.extend(page((total - LOG_PAGE).max(LOG_PAGE)).await?.data);
        }
        Ok(log.data.into_iter().map(|line| line.t.unwrap_or_default()).collect())
    }

    pub async fn abort_task(&self, task: &Upid) -> Result<()> {
        let request = Request::new(Method::DELETE, "/nodes/{node}/tasks/{upid}").host(&task.host()).arg(task);
        self.call::<IgnoredAny>(request).await.map(drop)
    }
}
