"""The modules of a control job: their spaces, networks and files. Every process uses these."""
