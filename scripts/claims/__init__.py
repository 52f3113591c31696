"""The study that tests the claims of the CaLE and DCO papers. results/README.md reports its findings."""
