"""The DICOM node: images come in from an archive, and results may go back to it."""
