"""Small tools that every other package uses: errors, files, paths and units."""
