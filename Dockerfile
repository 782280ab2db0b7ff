FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package drover

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/drover /source/target/release/drover-repairer /source/target/release/drover-upgrader /usr/local/bin/
ENTRYPOINT ["drover"]
