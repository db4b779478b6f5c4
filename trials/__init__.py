"""One trial: its spec and result, its stages, its worker and workloads, and the rehearsal."""
