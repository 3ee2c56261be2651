"""Starting a job on a standing cluster or on Kubernetes."""
