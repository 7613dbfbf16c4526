"""Infrastructure that does not depend on SAEs: files, devices, collectives and console output."""
