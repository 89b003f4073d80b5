//! The options of `batch --on kubernetes`.

use crate::error::{Error, Result};
use crate::policy::Span;
use crate::session::Home;
use crate::task::Elsewhere;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Kubernetes")]
pub struct Args {
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// [default: the context's]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// How long a pod may take to start, not counting a wait for room while others of the batch run [default: 10m]
    #[arg(long, value_name = "TIME")]
    start_timeout: Option<Span>,
}

impl Args {
    /// `None` for a local batch.
    pub fn connect(self, home: &Home, is_local: bool, image: Option<String>) -> Result<Option<Box<dyn Elsewhere>>> {
        match image.filter(|name| name != crate::image::HOST) {
            _ if is_local && self.context.is_none() && self.namespace.is_none() && self.start_timeout.is_none() => {
                Ok(None)
            }
            _ if is_local => Err(Error::new("--context, --namespace and --start-timeout need --on kubernetes")),
            None => Err(Error::new("--on kubernetes needs --image, with a worker's image that the cluster can pull")
                .hint("`pinfold image build worker --name REF` makes one")),
            Some(image) => self.cluster(home, image).map(Some),
        }
    }

    #[cfg(feature = "kubernetes")]
    fn cluster(self, home: &Home, image: String) -> Result<Box<dyn Elsewhere>> {
        let start_within = self.start_timeout.map_or(std::time::Duration::from_secs(600), |span| span.0);
        let options = crate::cluster::ClusterOptions {
            image,
            context: self.context,
            namespace: self.namespace,
            start_within,
            telling: |line| super::output::note(line),
        };
        Ok(Box::new(crate::cluster::Cluster::connect(home, options)?))
    }

    #[cfg(not(feature = "kubernetes"))]
    fn cluster(self, _: &Home, _: String) -> Result<Box<dyn Elsewhere>> {
        Err(Error::new("this Pinfold was built without Kubernetes").hint("install it with `--features kubernetes`"))
    }
}
