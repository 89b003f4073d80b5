//! Takes connections, as many at once as the server has room for. The rest wait in the listener's queue.

use std::sync::Arc;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::sync::Semaphore;

pub async fn serve(mut listener: impl Listener, router: Router, most: usize) -> ! {
    let room = Arc::new(Semaphore::new(most));
    loop {
        let place = room.clone().acquire_owned().await.expect("the semaphore is never closed");
        let (stream, _) = listener.accept().await;
        // Idle connections must not keep the waiting ones out, so only half may stay open between requests.
        let may_idle = room.available_permits() >= most / 2;
        let service = TowerToHyperService::new(router.clone());
        let connection = http1::Builder::new().keep_alive(may_idle).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!("a connection failed: {error}");
            }
            drop(place);
        });
    }
}
