#!/usr/bin/env bash
# Copies the web page's libraries from npm, at the versions in the vendor folder's package.json.
set -euo pipefail
vendor=$(cd "$(dirname "$0")/../src/headrace/server/web/vendor" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cp "$vendor/package.json" "$work"
npm install --silent --prefix "$work" --ignore-scripts --no-audit --no-fund --omit optional
cd "$work/node_modules"
cp @highlightjs/cdn-assets/{highlight.min.js,styles/github.min.css,styles/github-dark.min.css} \
    dompurify/dist/purify.min.js markdown-it/dist/browser/markdown-it.umd.min.js "$vendor"
cp idb-keyval/dist/umd.js "$vendor/idb-keyval.umd.js"

# The last five are bundled in markdown-it's build.
for package in @highlightjs/cdn-assets dompurify idb-keyval markdown-it \
    entities linkify-it mdurl punycode.js uc.micro; do
    licences=("$package"/LICEN[CS]E*)
    printf '===== %s =====\n\n%s\n\n' "$package" "$(cat "${licences[0]}")"
done > "$vendor/LICENSES.txt"
