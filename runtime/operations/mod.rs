//! What the command line, the servers and the library share.

mod launch;
