"""The ways in: the command line, the server, the workbench and the DICOM node."""
