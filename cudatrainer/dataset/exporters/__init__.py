"""Writers of the formats that other trainers read. They take the entries that any importer gives."""
