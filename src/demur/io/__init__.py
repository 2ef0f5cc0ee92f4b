"""Read a hospital's files: tables, annotations, images, DICOM, masks and slides."""
