# For one architecture, an image like that of `cargo xtask image`. From the root of the checkout:
#   docker build -f deploy/Dockerfile -t localhost/node-health:0.1.0 .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
# Naming the target keeps the static flag away from build scripts and macros.
RUN target=$(rustc --print host-tuple) \
 && RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --release --locked --target "$target" \
 && cp "target/$target/release/node-health" /node-health

FROM scratch
COPY --from=build /node-health /usr/bin/node-health
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/node-health"]
CMD ["run"]
