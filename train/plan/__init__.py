"""`eagle3-mla plan`: memory, disk and time, before anything is downloaded."""
