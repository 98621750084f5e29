"""One model in several replicas on Ray Serve, behind one address. Needs the ray extra."""
