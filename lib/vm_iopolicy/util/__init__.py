"""Small tools that every other package uses: errors, files, logging, paths and units."""
