FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin capve

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/capve /capve
COPY LICENSE /LICENSE
USER 65532:65532
ENTRYPOINT ["/capve"]
CMD ["run"]
